"""Finds logging faults in source code, without running it.

The `readers` turn Python, notebooks and YAML into `facts`, with the help of the `evaluator`, which
works on the `outline` of each function. The files in `codes` judge the facts. The names of each
framework's classes, hooks and parameters are data in `frameworks`.
"""
