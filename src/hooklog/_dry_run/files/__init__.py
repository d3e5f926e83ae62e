"""Keeps the user's files as they are, while the script seems to change them.

`overlay` says where a path leads in the dry run. `python` sends `open` and `os` there, and
`libraries` the compiled code that opens files by itself. `programs` serves the script's children.
"""
