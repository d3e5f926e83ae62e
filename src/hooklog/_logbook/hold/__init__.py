"""Holding values until their step, window or epoch ends.

The `Timeline` has the counters and the open epochs. An `Epoch` has a `Series` for each name, whose
values move on to a `Tally` for each level. A tally folds old values into a `Part` (`exact`), so the
memory stays flat. `keys` refuses two calls that would write to one key.
"""
