"""Products whose rows come in groups, each with a matrix of its own, and the layer made of two."""
