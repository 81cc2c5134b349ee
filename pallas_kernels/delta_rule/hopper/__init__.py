"""The delta rule on Hopper, in Mosaic GPU, for 16-bit heads.

It works on tiles of 128 keys and 128 value columns. Copies fill a smaller head up with zeros, and
a wider one takes a program for each block of columns.

In a scan (`scan.py`), one program takes a value head through a range of tokens, and T and P never
leave its shared memory. Its four warpgroups have two roles:

- Two *prepare* alternate chunks, and fetch q and k by TMA (`prepare.py`). An inverse is a chain of
  ten small products, so one warpgroup would keep the others waiting.
- Two *scan*, each with 64 columns of the state in its registers, and fetch v (`scanner.py`).

`pipeline.py` has the rings and barriers between them. The forward pass is one scan. The backward
pass is two side by side, for S and E and in reverse for dS and dV, and then `gradients.py`.

float16 tiles are rounded to bfloat16 before they meet a state, which needs that range.
"""
