"""What the Triton and the Hopper kernels share."""
