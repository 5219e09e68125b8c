"""Checks the CUDA code against the CPU, then measures it."""
