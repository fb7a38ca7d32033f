"""What every layer needs, and nothing of GPUs: spelling, output files, forks, shipped folders."""
