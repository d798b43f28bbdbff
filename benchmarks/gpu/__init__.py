"""What a card should run, and what the compilers show with none."""
