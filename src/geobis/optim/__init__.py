"""The optimizers. Start at `optimizer.py`, and follow a step into `sampled`, `tiled` or `free`."""
