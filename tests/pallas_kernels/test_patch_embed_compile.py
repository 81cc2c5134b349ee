"""The patch embedding's largest tiles fit the cards with the least shared memory."""

import torch

import q7x2_jax
from tests.pallas_kernels.test_compile import A10, assert_compiles


def test_the_largest_tiles():
    x, weight = (
        torch.empty(shape, device="meta") for shape in ((64, 1, 224, 224), (768, 1, 16, 16))
    )
    assert_compiles(q7x2_jax.patch_embed, (x, weight), {"precision": "tf32x3"}, A10)
