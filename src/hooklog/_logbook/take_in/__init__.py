"""Taking a call in: from `log`, a hook or a loop over `steps`.

`intake` checks a call to `log`. `hooks` ends steps and epochs as hooks are entered and left.
`steps` is the iterator over batches, `driver` ends that loop's steps and its epoch, and `loops`
keeps track of the drivers.
"""
