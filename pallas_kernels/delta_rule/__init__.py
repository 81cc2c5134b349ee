"""The gated delta rule:  S ← diag(exp(g)) S;   S ← S + k ⊗ β (v − Sᵀk);   o = scale · Sᵀq.

`passes.py` runs the chunked form with the kernels of a variant in `common/variants.py`. A variant's
folder has its arithmetic, and `scan/` all that the variants share. `recurrent/` is for decoding.
"""
