"""Saving and loading a logbook's state."""
