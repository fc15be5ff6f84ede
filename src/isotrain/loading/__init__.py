"""Data loading: the sampler runs on the first rank, and each rank loads its shard of the batch."""
