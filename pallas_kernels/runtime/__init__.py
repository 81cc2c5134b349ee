"""Launches kernels: on a GPU, in the interpreter, or from torch."""
