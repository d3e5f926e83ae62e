"""Carries out what `on_step` and `on_epoch` promise."""
