"""Row tracking: how each tensor relates to the global batch, and that batch's loss."""
