"""Tuning many problems on many devices."""
