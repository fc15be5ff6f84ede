"""The global batch: its rows, its loss, its statistics and its random numbers."""
