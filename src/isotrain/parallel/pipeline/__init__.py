"""Pipeline parallelism: every rank runs the model's own forward, less the other stages' work."""
