"""Parametric attention over ragged rows, and its pool.

    s = keys · query          w = softmax(s) within each sequence
    y[t] = w[t] · x[t]        or, pooled, y[n] = Σ w[t] · x[t]

    a[t] = x[t] · dy          ds = w · (a − Σ w·a)
    dx = w · dy               dkeys = ds · query          dquery = Σ ds · keys

where dy is the cotangent of row t, or of its sequence if pooled. `offsets` adds up the lengths,
`summary` reads the rows once for what each sequence sums to, and `spread` takes that back to the
rows: at once for most short sequences, and in a later kernel for the rest. The pool's forward pass
needs no `spread`.
"""
