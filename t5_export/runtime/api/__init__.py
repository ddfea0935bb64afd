"""What every caller and every model share. It imports nothing else of ours."""
