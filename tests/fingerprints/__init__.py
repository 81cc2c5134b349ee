"""Fingerprints of the kernels' lowered code, and a record of those that passed on a GPU.

Without a GPU, no test runs a Mosaic kernel or the IR that the Triton lowering writes. A kernel
whose fingerprint is in the record is the same code that passed there.
"""
