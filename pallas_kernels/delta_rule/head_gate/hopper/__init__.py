"""The rule on Hopper, in Mosaic GPU, for 16-bit heads.

It works on tiles of 128 keys and 128 value columns. Copies pad a smaller head with zeros, and a
wider one takes a program for each block of columns.

The scan's producers compute T and P (`prepare.py`), which never leave shared memory. There are two,
since an inverse is a chain of ten small matmuls. The forward pass is one scan. The backward pass is
two in one launch, for S and E and in reverse for dS and dV, and then `gradients.py`. That takes
two chunks at a time, so the scans write only every second state.

float16 tiles are rounded to bfloat16 before they meet a state, which needs that range.
"""
