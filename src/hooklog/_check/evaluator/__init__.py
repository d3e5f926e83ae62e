"""Follows Python code without running it, on values that are known only in part.

A `scope` works out the value of an expression when it is asked for. The `tracer` goes through the
calls of a hook and of its helpers, and asks for what it needs.
"""
