"""Attention's options, arguments and masks, which are the same forward and backward."""
