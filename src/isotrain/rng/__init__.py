"""Random numbers: one RNG state that all ranks batch, and independent draws for different rows."""
