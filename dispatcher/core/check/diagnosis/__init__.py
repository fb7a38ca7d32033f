"""Tells where a failed check's errors lie, and which of its op's mistakes they match."""
