"""The chunked rule with one gate for each head, as in Gated DeltaNet.

Within a chunk, with `c` the running sum of g, `G[i,j] = exp(c[i] − c[j])` for i ≥ j, S the state
that enters the chunk, and q and k already normalised and scaled:

    T  = (I + strict_lower(KKᵀ ∘ G ∘ βᵀ))⁻¹          prepare.py, all chunks at once
    P  = QKᵀ ∘ G ∘ βᵀ
    E  = T (V − exp(c) ∘ KS)                         steps.py, chunk after chunk
    O  = exp(c) ∘ QS + P E
    S' = exp(c_last) S + Kᵀ (exp(c_last − c) ∘ β ∘ E)

T is the inverse of the WY representation, and E each token's prediction error `v − Sᵀk`. With β on
T's columns, the gradient that reaches E through T is v's, and gradients.py needs neither T nor v.

The kernels multiply q and k as they lie in memory. The norms and the scale are factors of a row or
a column, and are applied to the matmuls' float32 results.
"""
