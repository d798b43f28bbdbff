"""Seeing or serving torch's own calls, for `capture`, `exec` and `optimize`."""
