"""The scan in Triton, over chunks that a kernel of the variant has prepared."""
