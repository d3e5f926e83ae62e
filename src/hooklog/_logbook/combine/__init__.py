"""Combining values over the ranks. On one process, only `router` and `reduction` do anything.

All goes through torch's store: a collective of ours could pair with one of DDP's, and the job would
hang without a word.

Step values: no rank waits. `router` gives each ended step to its rank's `exchange`, which sends
many steps at once to the first rank, as a post (`posts`). There the `merger` holds each step until
all ranks have passed it, and delivers one record for it.

Epoch values: all ranks wait for the result. `reduction` brings this rank's partial results to a
meeting (`meetings`), and gets those of all ranks back.

`shared_steps` lets any rank read a reduced window before the first rank has delivered it. `ranks`
knows the process group, `mailbox` the store's keys, and `waits` the time limits.
"""
