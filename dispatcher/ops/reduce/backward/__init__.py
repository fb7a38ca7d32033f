"""The gradients of a row function, from its traced graph."""
