"""The causal depthwise convolution.

    p[t] = bias + Σ_w weight[w] · x[t − (W−1) + w]          y[t] = f(p[t])

where the W−1 tokens before a sequence are its initial state, and its last W−1 are the final one.

Triton cannot shift a tile, and loading each shift would make the backward pass evaluate f' W times.
So a program walks a partition of tokens for a block of channels, with the last few in registers. It
loads several tokens before it uses the first, to keep the memory busy.

y may be written as several arrays that split the channels, which spares a layer the copy of q, k
and v out of one.
"""
