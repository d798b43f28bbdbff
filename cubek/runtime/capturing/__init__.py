"""Seeing, or serving, the products and convolutions of a program that does not call us."""
