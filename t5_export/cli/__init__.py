"""The command line: flags and gin."""
