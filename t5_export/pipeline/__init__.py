"""The one path of every export: read, write, verify, publish."""
