"""A vision tower: its shape as data, a compiled pass for the CPU, and PyTorch for a GPU."""
