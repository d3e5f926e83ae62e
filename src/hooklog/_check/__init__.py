"""Finds logging faults in source code, without running it.

`run` splits the paths into projects, and `project` checks one in three steps:

1. The `readers` find the classes and the monitors in Python, notebooks and YAML.
2. The `evaluator` follows each hook to its logging calls, and records them as `facts`.
3. The files in `codes` turn the facts into findings, and into skips where a fact is unknown.

The names of each framework's classes, hooks and parameters are data in `frameworks`.
"""
