"""Number formats and the loss scale."""
