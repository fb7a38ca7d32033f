"""Tuning tables, and the search that fills them."""
