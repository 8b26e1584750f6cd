"""Arithmetic over pages: the fused CPU decoder and its plain PyTorch twin."""
