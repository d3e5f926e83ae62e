"""Gathers facts from Python files, notebooks and YAML."""
