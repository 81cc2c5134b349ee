"""Reads transformers' `config.json` into the records of `stack.py`.

`families.py` lists each family's readers. They read only the keys that the family's own code reads,
with its defaults, and raise for a value that they cannot use. `q7x2_jax/shapes/_guess.py` serves
estimates of all other models, and nothing that computes a result uses it.
"""
