"""RoPE's options and angles, for every op that turns Q or K."""
