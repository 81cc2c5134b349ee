"""The patch embedding of the Oasis video model."""

from collections.abc import Callable

from torch import Tensor, nn

from q7x2_jax._core.checks import check_flag
from q7x2_jax._core.layer_checks import Precision, check_patch_layer, check_precision
from torch_bridge._ops import patch_embed
from torch_bridge.nn import _cudnn
from torch_bridge.nn._submodules import is_plain


class OasisPatchEmbed(nn.Module):
    """Takes the place of Open-Oasis's `PatchEmbed`, and loads its `state_dict`.

    While an adapter or a hook is attached to `proj`, that module runs in place of the kernel.

    Args:
        img_height: The height of the images.
        img_width: Their width.
        patch_size: The side of a square, or `(ph, pw)`.
        in_chans: The images' channels.
        embed_dim: The result's.
        norm_layer: Makes the module that is applied to the result, from `embed_dim`.
        flatten: Whether the result is `[B, patches, E]`, and not `[B, *grid, E]`.
        precision: As for `patch_embed`. None follows `nn.Conv2d`: `"tf32"` on CUDA while cuDNN may
            use it, and otherwise `"float32"`.

    Example:
        >>> import torch, torch_bridge
        >>> layer = torch_bridge.nn.OasisPatchEmbed(18, 32, 2, in_chans=16, embed_dim=64)
        >>> layer(torch.ones(3, 16, 18, 32)).shape
        torch.Size([3, 144, 64])
    """

    def __init__(
        self,
        img_height: int = 256,
        img_width: int = 256,
        patch_size: int | tuple[int, int] = 16,
        in_chans: int = 3,
        embed_dim: int = 768,
        norm_layer: Callable[[int], nn.Module] | None = None,
        flatten: bool = True,
        precision: Precision | None = None,
    ) -> None:
        super().__init__()
        image = {"img_height": img_height, "img_width": img_width}
        height, width = check_patch_layer(
            patch_size, (2,), in_chans=in_chans, embed_dim=embed_dim, **image
        )
        if isinstance(norm_layer, nn.Module) or not (norm_layer is None or callable(norm_layer)):
            raise TypeError(f"norm_layer must make a module from embed_dim, got {norm_layer!r}")
        check_flag("flatten", flatten)
        if precision is not None:
            check_precision(precision)
        self.img_size, self.patch_size = (img_height, img_width), (height, width)
        self.grid_size = img_height // height, img_width // width
        self.num_patches = self.grid_size[0] * self.grid_size[1]
        self.flatten, self.precision = flatten, precision
        self.proj = nn.Conv2d(in_chans, embed_dim, self.patch_size, stride=self.patch_size)
        self.norm = nn.Identity() if norm_layer is None else norm_layer(embed_dim)

    def forward(self, x: Tensor, random_sample: bool = False) -> Tensor:
        """Embeds `x: [B, C, H, W]`, which must have the layer's size unless `random_sample`."""
        if x.ndim != 4:
            raise ValueError(f"x must have shape [B, C, H, W], got {list(x.shape)}")
        if not random_sample and tuple(x.shape[2:]) != self.img_size:
            raise AssertionError(
                f"x must have the image size {self.img_size} unless random_sample is set, got "
                f"{tuple(x.shape[2:])}"
            )
        if not is_plain(self.proj, nn.Conv2d):
            y = self.proj(x).permute(0, 2, 3, 1)
            return self.norm(y.flatten(1, 2) if self.flatten else y)
        precision = self.precision or _convolution_precision(x.device.type)
        weight, bias = self.proj.weight, self.proj.bias
        return self.norm(patch_embed(x, weight, bias, precision=precision, flatten=self.flatten))

    def extra_repr(self) -> str:
        return f"img_size={self.img_size}, flatten={self.flatten}, precision={self.precision!r}"


def _convolution_precision(device_type: str) -> Precision:
    return "tf32" if device_type == "cuda" and _cudnn.uses_tf32 else "float32"
