"""The rules and the validator. Nothing here knows of the layers above."""
