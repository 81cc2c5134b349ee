"""The public ops: their checks, and the implementations that they choose from."""
