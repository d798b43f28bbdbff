"""The store: every trial and result, in SQLite or PostgreSQL."""
