"""Holding values until their step, window or epoch ends."""
