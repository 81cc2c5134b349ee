"""Helpers for Mosaic GPU kernels. They use raw MLIR, so only such kernels import them."""
