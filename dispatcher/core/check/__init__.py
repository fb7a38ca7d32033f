"""Holds outputs against an op's reference."""
