"""Checking and racing stored results again."""
