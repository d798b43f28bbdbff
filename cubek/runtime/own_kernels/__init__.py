"""`cubek.tunable`: serving, capturing and tuning a user's own Triton kernel."""
