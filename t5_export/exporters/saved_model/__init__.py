"""The SavedModel target."""
