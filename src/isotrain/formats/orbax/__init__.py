"""Orbax checkpoints, read and written without JAX."""
