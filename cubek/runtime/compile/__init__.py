"""Serving from compiled graphs: our operators, and the back end that `torch.compile` finds."""
