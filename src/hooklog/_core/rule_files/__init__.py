"""Rule files: `document` reads one, `schema` checks its keys, and `chain` follows `extends`."""
