"""Saving and loading a logbook's state. `state_format` has its shape, and `state` the rest."""
