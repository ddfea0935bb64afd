"""The native SavedModel graph."""
