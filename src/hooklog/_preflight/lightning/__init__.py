"""What Preflight and the dry run know of a Lightning run. Nothing here imports Lightning."""
