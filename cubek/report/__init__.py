"""Plots and pages of what was tuned."""
