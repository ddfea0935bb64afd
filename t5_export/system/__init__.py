"""Files, worker processes, progress, memory and disk."""
