"""Following a service: its tables come in, and misses go out, away from the call path."""
