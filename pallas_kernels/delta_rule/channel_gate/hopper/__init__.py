"""Kimi delta attention on Hopper, in Mosaic GPU, for 16-bit heads of 128.

A chunk takes several times as long to prepare as with one gate for a head, and a scan would wait
for it. So `prepare.py` is a kernel of its own, which fills the card, and the scans (`scan.py`) only
load what it wrote. They are then fast enough that a sequence is seldom split.

Channels are in permuted order wherever q, k and g are in registers or in shared memory. Sums over
channels do not depend on it, and each thread can read and write global memory by itself.
"""
