"""The global view: a batch that is sharded over the ranks, and behaves as the whole.

A tensor is a `Shard`, or else replicated. As for weights, a replicated tensor's gradient is spread
over the ranks and adds up to the true one, while a shard's gradient is complete for its own rows.
"""
