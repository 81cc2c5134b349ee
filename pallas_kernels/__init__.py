"""Pallas kernels and their launch settings. Private: use `q7x2_jax` or `torch_bridge`.

Nothing here checks its arguments or chooses between implementations.
"""
