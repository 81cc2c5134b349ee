"""The general path, on which XLA runs an op."""
