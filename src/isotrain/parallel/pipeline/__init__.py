"""Pipelines: every rank runs the model's own forward, with other stages' work left out."""
