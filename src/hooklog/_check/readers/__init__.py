"""Gathers facts from Python files, notebooks, YAML and live objects."""
