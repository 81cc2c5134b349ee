"""The chunked delta rule with a decay for each key channel: Kimi delta attention, or KDA.

Within a chunk, with G the running sum of g:

    ⟨x, k⟩[i, j] = Σ_d x[i,d] · k[j,d] · exp(G[i,d] − G[j,d])
    T  = (I + strict_lower(⟨K, K⟩ ∘ βᵀ))⁻¹           prepare.py, all chunks at once
    P  = lower(⟨Q, K⟩ ∘ βᵀ)
    Qr = exp(G) ∘ Q      Kr = exp(G) ∘ K      Kw = exp(G_last − G) ∘ β ∘ K

    E  = T (V − Kr S)                                steps.py, chunk after chunk
    O  = Qr S + P E
    S' = exp(G_last) ∘ S + Kwᵀ E

The decay lies inside the sums over channels, so it cannot be applied after a matmul as it is for
one gate a head. `levels.py` splits it between the operands.
"""
