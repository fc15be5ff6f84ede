"""Data parallelism: DDP's gradient buckets, ZeRO stages 1 to 3 (FSDP), and HSDP."""
