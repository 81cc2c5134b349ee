"""The scan over chunks that the variants share, and its splitting of long sequences."""
