"""The jitted pieces that a convolution's forms choose. Capitals are compile-time values."""
