"""The rule one token at a time, or a few, for decoding."""
