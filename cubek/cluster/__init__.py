"""Sweeps over the devices of a Ray cluster."""
