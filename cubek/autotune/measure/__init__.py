"""Checking and timing, as a device's worker does them."""
