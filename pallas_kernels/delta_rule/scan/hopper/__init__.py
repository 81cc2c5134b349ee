"""The warp-specialised scan on Hopper, and the copies of the gradient kernels.

A program takes a value head through a range of tokens. Two *producer* warpgroups fill a ring in
shared memory with alternate chunks. Two *consumer* warpgroups each keep 64 columns of the state in
registers, and fetch v. A variant supplies the ring, the producers and the consumers' step.
"""
