"""Context parallelism: ring attention over a sequence that is sharded across ranks."""

from isotrain.parallel.context.ring import Ring, ring_attention

__all__ = ["Ring", "ring_attention"]
