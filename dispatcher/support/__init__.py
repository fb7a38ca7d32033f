"""What every layer needs, and nothing of GPUs: spelling, output files, forks, workers, shipped folders."""
