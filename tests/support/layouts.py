"""A tensor's values, laid out in ways that a kernel cannot read as they are."""

import torch


def sliced(x):
    return torch.stack([x, x], dim=-1)[..., 1]


def transposed(x):
    return x.transpose(0, -1).contiguous().transpose(0, -1)


def misaligned(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


def negated(x):
    return torch._neg_view(-x)
