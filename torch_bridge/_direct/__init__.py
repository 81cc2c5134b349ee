"""The direct path: a built-in op's Pallas kernels, launched on torch's stream with torch's memory.

`steps.py` reads the launches off the op's jaxpr, `triton_compiler.py` compiles their kernels,
`driver.py` launches them, and `plan.py` replays the whole for one set of shapes.
"""
