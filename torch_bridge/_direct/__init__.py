"""The direct path: a built-in op's Pallas kernels, launched on torch's stream with torch's memory.

`steps.py` reads the launches off the op's jaxpr, `triton_compiler.py` and `mosaic_compiler.py`
compile their kernels, `driver.py` launches them, and `plan.py` replays the whole for one set of
shapes. `residuals.py` keeps a backward pass from repeating the forward pass's launches.
"""
