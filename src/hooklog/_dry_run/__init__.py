"""`hooklog dry-run`: runs the user's command with short loops, and observes what it logs.

`launch` and `report` run in hooklog's own process, and all else in the user's processes. There
`startup` patches each framework as it is imported, and an `Observer` follows each of its runs.
"""
