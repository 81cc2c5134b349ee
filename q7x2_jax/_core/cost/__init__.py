"""The cost model, behind `q7x2_jax.cost` and `torch_bridge.estimate`."""
