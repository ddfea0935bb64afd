"""Runs an export over files."""
