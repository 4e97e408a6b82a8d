"""Which nodes may be batched or multi-threaded: row independence and kernel invariance."""
