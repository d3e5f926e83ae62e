"""Carries out what `on_step` and `on_epoch` promise.

`book` is the public face, and `aggregator` acts when a step, an epoch or the run ends. A value
passes through `take_in`, `hold`, `combine` and `deliver`, in this order. `save` turns whatever is
undelivered into JSON.
"""
