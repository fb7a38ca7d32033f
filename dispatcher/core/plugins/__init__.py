"""Finds the plugins, their GPUs, and the device that a target names."""
