"""The built-in ops, each a plugin like any other."""
