"""The parametric attention layer."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from q7x2_jax._core.layer_checks import check_attention_layer
from torch_bridge._ops import parametric_attention


class ParametricAttention(nn.Module):
    """Weights the rows of each sequence by their likeness to a learned `query`.

    Args:
        width: The size of the query, and so of the keys. The query starts as U(−0.1, 0.1).
        key_transform: Makes the keys from x, row by row. A module is trained with the layer.
            Without it, the keys are x. It also sees any padding, which must then be finite.
        device: The query's device.
        dtype: The query's dtype.

    Example:
        >>> import torch, torch_bridge
        >>> layer = torch_bridge.nn.ParametricAttention(8, key_transform=torch.nn.Linear(8, 8))
        >>> layer(torch.ones(5, 8), torch.tensor([2, 3])).shape
        torch.Size([5, 8])
    """

    def __init__(
        self,
        width: int,
        *,
        key_transform: Callable[[Tensor], Tensor] | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_attention_layer(width, key_transform)
        self.width = int(width)
        self.key_transform = key_transform
        self.query = nn.Parameter(torch.empty(self.width, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.uniform_(self.query, -0.1, 0.1)

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        """The weighted rows of the sequences that lie end to end in `x: [T, D]`."""
        keys = None if self.key_transform is None else self.key_transform(x)
        return parametric_attention(x, self.query, lengths, keys=keys)

    def extra_repr(self) -> str:
        return str(self.width)
