"""Finds logging faults in source code, without running it.

The `readers` turn Python, notebooks, YAML and live objects into `facts`, with the help of the
`evaluator`. One file in `codes` judges them for each code. What is particular to a framework is
data in `frameworks`.
"""
