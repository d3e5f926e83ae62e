"""Carries out what `on_step` and `on_epoch` promise.

The way of one value, in the order in which to read:

1. `Logbook.log` (book.py) appends it to the buffer of its `Series` (hold/epoch.py). The first call
   of its kind is checked in full on the way (take_in/intake.py).
2. `Aggregator.end_step` (aggregator.py) empties the buffers. The step's values become a `Record`,
   and an epoch value joins its `Tally` (hold/tally.py).
3. `Aggregator.end_epoch` reduces the tallies to one more record (combine/reduction.py).
4. `Delivery` (deliver/delivery.py) gives each record to `read`, the monitors and the sinks.

On several ranks, or with values on a device, a step goes through combine/router.py between 2 and 4.
The user ends steps and epochs, or hooks do (take_in/hooks.py), or a loop over `Logbook.steps` does
(take_in/driver.py). closing.py ends the run, and `save` turns what is undelivered into JSON.
"""
