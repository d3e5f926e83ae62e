"""`hooklog dry-run`: runs the user's command with short loops, and observes what it logs.

1. `launch`, in hooklog's own process, makes a temporary folder and starts the command.
2. `warden`, a process in between, forbids writes outside that folder and stops the command.
3. In each Python of the command, `files` redirects all writes to the folder, and `startup` patches
   each framework. An `Observer` saves each run there, and `report` makes the verdict from them.
"""
