"""From a plan to a program that a device can launch, by way of the compile cache."""
