"""The loop IR: loops over flat buffers, with vectors of a run-time length."""
