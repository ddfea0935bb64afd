"""Compares an artifact with an oracle."""
