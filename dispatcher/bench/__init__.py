"""Speed beside the peers, and tuning sweeps. Internal: use `dispatcher bench` and `dispatcher tune`.

The command's own process never imports PyTorch or touches the GPU; its children do.
"""
