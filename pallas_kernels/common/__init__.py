"""Helpers for Triton kernels: tiles, packed sequences and state slots."""
