"""The programs whose answers an export is held to."""
