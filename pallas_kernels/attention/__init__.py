"""Causal softmax attention that visits only the keys that its mask allows.

Query i sees key j if `j ≤ last[i] < ends[j]`. Without a cache `last[i]` is i. In a packed row
`ends[j]` is the end of j's document, and in a prefix tree in depth-first order that of j's subtree.

    P  = softmax(scale · Q Kᵀ)        O  = P V             L = logsumexp(scale · Q Kᵀ)
    dS = P ∘ (dO Vᵀ − rowsum(dO ∘ O))
    dQ = scale · dS K                 dK = scale · dSᵀ Q   dV = Pᵀ dO

The query heads of a group read the same keys, so a tile's rows run over tokens and those heads at
once. A single token then fills a few rows of one tile, and the keys are read once.
"""
