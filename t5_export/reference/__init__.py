"""Forward passes in plain NumPy, which share no arithmetic with any graph."""
