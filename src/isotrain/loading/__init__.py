"""Data loading: each rank gets its shard of the reference's batches, for 1/N of the work."""
