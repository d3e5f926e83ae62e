"""`hooklog dry-run`: runs the user's command with short loops, and observes what it logs.

`launch` and `report` run in hooklog's own process, `warden` in one of its own, and all else in the
user's processes. There `files` keeps every file as it is, `startup` patches each framework as it is
imported, and an `Observer` gathers the facts of each run for the judge of monitors.
"""
