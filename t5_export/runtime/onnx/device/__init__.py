"""Runs a portable export with its caches where its graphs run, be that a GPU or the CPU."""
