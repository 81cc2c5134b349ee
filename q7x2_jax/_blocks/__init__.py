"""The parts of a decoder as plain functions of their weights, with no need of Flax.

The Flax layers and `CausalLM` run them, and `q7x2 estimate` traces them.
"""
