"""Delivering records: to `read`, the monitors and the sinks."""
