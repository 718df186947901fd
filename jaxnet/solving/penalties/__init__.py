"""The default search for spin problems with penalty terms, and the recovery of their constraints."""
