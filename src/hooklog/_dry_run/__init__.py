"""`hooklog dry-run`: runs the user's command with short loops, and observes what it logs.

`launch` and `report` run in hooklog's own process. All else runs in the user's processes.
"""
