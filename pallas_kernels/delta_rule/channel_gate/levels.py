"""Splits the decay from token j to token i into a factor for each, so that no factor overflows.

Any anchor a gives `exp(G[i] − G[j]) = exp(G[i] − a) · exp(a − G[j])`, and both factors are at most
1 if a lies between the two. So the chunk is halved again and again. Each *level* has an anchor in
the middle of each of its blocks, and covers the pairs that lie on either side of one. The last
level covers all pairs within its blocks, so one factor grows there. It comes as soon as that factor
stays in range: at once for most gates, and at blocks of 8 for any.

That choice, and an anchor that lies after a token, make its rounding depend on later tokens. So the
*causal* levels always go down to blocks of 8, and anchor those at their first token.
"""

LOWEST_GATE = -20.0
"""g is clamped here. That leaves 2e-9 of a state, and four such gates are in float32's range."""

RANGE = 87.0
"""The most that half a block of the last level may decay, in base 2, if it is longer than 4."""

SHIFT = 14.0  # Centres the last level's factors, which go from 2⁻¹¹⁵ to 2⁸⁷, in that range.
CAUSAL_SHIFT = 101.0  # Likewise for seven gates, which go down to 2⁻²⁰².
TINY = 1e-30  # The least peak by which the gradient kernels divide a matrix.
