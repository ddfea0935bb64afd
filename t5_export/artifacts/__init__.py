"""What an export is on disk: its file names, its manifest, publishing and loading."""
