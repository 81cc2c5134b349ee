"""The shapes that each op meets on one GPU of a deployment, for built-in models or a config."""

from q7x2_jax.shapes._grids import ShapeRow, generate_rows, generate_split_qkv_rmsnorm_rope_rows
from q7x2_jax.shapes._models import built_in_models

__all__ = ["ShapeRow", "built_in_models", "generate_rows", "generate_split_qkv_rmsnorm_rope_rows"]
