"""Parts of tools/benchmark.py and its siblings."""
