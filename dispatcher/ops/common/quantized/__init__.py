"""Quantized weights: their formats, raw and packed."""
