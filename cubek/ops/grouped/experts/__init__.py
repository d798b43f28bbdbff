"""A whole layer of experts: gather, gate and up, activation, down, and the weighted sum."""
