"""Sharded tensors, which have the full shape and hold only this rank's local shard."""
