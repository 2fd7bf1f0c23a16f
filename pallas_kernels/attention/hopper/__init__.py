"""Attention on Hopper GPUs, in Mosaic GPU. `passes` chooses the kernels and `jobs` is the frame that they share."""
