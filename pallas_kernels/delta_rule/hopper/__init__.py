"""The delta rule's forward pass on Hopper, in Mosaic GPU, for bfloat16 heads of 128.

One program takes a value head through a range of tokens, and T and P never leave its shared memory.
Its four warpgroups have two roles:

- Two *prepare* alternate chunks, and fetch q and k by TMA (`prepare.py`). An inverse is a chain of
  ten small products, so one warpgroup would keep the others waiting.
- Two *scan*, each with 64 columns of the state in its registers, and fetch v (`scan.py`).

`pipeline.py` has the rings and barriers between them.
"""
