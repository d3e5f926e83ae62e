"""Taking a call in: from `log`, a hook or a loop over `steps`."""
