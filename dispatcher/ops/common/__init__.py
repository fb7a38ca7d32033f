"""What several ops share. Ops import from here, and never from each other."""
