"""Inspects, repairs and uploads what has been exported."""
