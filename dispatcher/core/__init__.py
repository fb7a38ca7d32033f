"""Routing, the cache, tensors, the check and results. Knows no vendor and no op."""
