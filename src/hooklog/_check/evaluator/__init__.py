"""Follows Python code without running it, on values that are known only in part."""
