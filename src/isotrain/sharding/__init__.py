"""Tensors that have the whole shape but hold only this rank's part."""
