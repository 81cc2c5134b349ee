"""Kimi delta attention on Hopper, in Mosaic GPU, for 16-bit heads of 128.

A chunk takes several times as long to prepare as with one gate for a head, and a scan would wait
for it. So `prepare.py` is a kernel of its own, which fills the card, and the scans (`scan.py`) only
load what it wrote. They are then fast enough that a sequence is seldom cut.

Channels are in woven order wherever q, k and g are in registers or in shared memory. A sum over
channels does not mind, and each thread reads and writes global memory by itself.
"""
