"""The Triton kernels, for any dtype and head size."""
