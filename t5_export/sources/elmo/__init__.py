"""Reads what bilm-tf saves."""
