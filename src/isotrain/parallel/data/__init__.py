"""Data parallelism: buckets of weights and gradients, and the ZeRO stages over them."""
