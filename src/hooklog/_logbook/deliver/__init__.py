"""Delivering records: to `read`, the monitors and the sinks. `delivery` calls the others."""
