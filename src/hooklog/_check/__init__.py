"""Finds logging faults in source code, without running it."""
