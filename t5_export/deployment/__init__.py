"""Everything that happens to an export after it is written."""
