"""Follows Python code without running it, on values that are known only in part.

The `tracer` goes through the calls in a hook's `outline`, and enters each helper that may log
according to its `summary`. When it needs a key, an option or the outcome of a test, it asks the
function's `scope`, which works backwards from the expression to the statements that set its
variables. What cannot be worked out is UNKNOWN, which may lead to a skip but not to a finding.
"""
