"""The chunked gated delta rule.

Within a chunk, with `c` the running sum of g, `G[i,j] = exp(c[i] − c[j])` for i ≥ j, S the state
that enters the chunk, and q and k already normalised and scaled:

    T  = (I + strict_lower(KKᵀ ∘ G ∘ βᵀ))⁻¹          prepare.py, all chunks at once
    P  = QKᵀ ∘ G ∘ βᵀ
    E  = T (V − exp(c) ∘ KS)                         steps.py, chunk after chunk
    O  = exp(c) ∘ QS + P E
    S' = exp(c_last) S + Kᵀ (exp(c_last − c) ∘ β ∘ E)

E is each token's prediction error `v − Sᵀk`. With β on the columns of T, the gradient that reaches
E through T is the gradient of v, and gradients.py needs neither T nor v.

The kernels multiply q and k as they lie in memory. The norms and the scale are factors of a row or
a column, and are applied to the float32 products.
"""
