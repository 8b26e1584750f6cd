"""The fused CPU decoder. docs/kernels.md explains how its parts fit."""
