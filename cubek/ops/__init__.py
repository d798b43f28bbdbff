"""Each operation's folder holds all that is particular to it. `core/operation.py` finds them."""
