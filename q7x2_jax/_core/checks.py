"""Checks the ops' arguments, and brings them into the form that the primitives take.

The checks read only `shape` and `dtype`, and compare sizes without converting them. So the torch
bridge runs the same checks on its tensors, with symbolic sizes too.
"""

import math
import numbers
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_FLOATS = (jnp.dtype(jnp.float32), jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float16))


class Spec(NamedTuple):
    """An array's shape and dtype."""

    shape: tuple[Any, ...]
    dtype: Any


class Sizes(dict[str, Any]):
    """The sizes of named axes, as the arguments seen so far have set them."""

    def floats(self, name: str, array: Any, axes: str, *, like: Any = None) -> None:
        """Checks a float array against `axes`, such as `"B T Hv"`, and against `like`'s dtype."""
        dtype = dtype_of(name, array)
        if dtype not in _FLOATS:
            raise TypeError(f"{name} must be float32, bfloat16 or float16, got {dtype}")
        if like is not None and dtype != like.dtype:
            raise TypeError(
                f"{name} must have the other activations' dtype, {like.dtype}, got {dtype}"
            )
        self.match(name, array, axes)

    def integers(self, name: str, array: Any, axes: str) -> None:
        if not jnp.issubdtype(dtype_of(name, array), jnp.integer):
            raise TypeError(f"{name} must have an integer dtype, got {array.dtype}")
        self.match(name, array, axes)

    def match(self, name: str, array: Any, axes: str) -> None:
        """Checks a shape against the axes that are known, and learns the sizes of the others."""
        names = self._spell_out(axes.split(), len(array.shape))
        if len(array.shape) != len(names) or any(
            axis in self and self[axis] != size
            for axis, size in zip(names, array.shape, strict=True)
        ):
            wanted = ", ".join(f"{axis}={self[axis]}" if axis in self else axis for axis in names)
            raise ValueError(f"{name} must have shape [{wanted}], got {list(array.shape)}")
        for axis, size in zip(names, array.shape, strict=True):
            self.setdefault(axis, size)

    def _spell_out(self, axes: list[str], rank: int) -> list[str]:
        """Expands `*rows` into numbered axes, and derives the size of `W-1` from that of W."""
        names = []
        for axis in axes:
            if axis.endswith("-1") and axis[:-2] in self:
                self[axis] = self[axis[:-2]] - 1
            if axis.startswith("*"):
                count = self.setdefault(axis, max(rank - len(axes) + 1, 0))
                names += [f"{axis[1:]}{i}" for i in range(count)]
            else:
                names.append(axis)
        return names

    def packing(self, cu_seqlens: Any) -> None:
        """Checks `cu_seqlens` against the sizes B and T, and sets the number of sequences."""
        count = 1
        if cu_seqlens is not None:
            dtype_of("cu_seqlens", cu_seqlens)
            flat = len(cu_seqlens.shape) == 1
            if flat and self["B"] != 1:
                raise ValueError(
                    f"cu_seqlens must have shape [B={self['B']}, N+1] for a batch of more than "
                    f"one row, got {list(cu_seqlens.shape)}"
                )
            self.integers("cu_seqlens", cu_seqlens, "N+1" if flat else "B N+1")
            if self["N+1"] < 1:
                raise ValueError("cu_seqlens must hold at least one offset in a row, got none")
            _check_offsets(host_values(cu_seqlens), self["T"])
            count = self["N+1"] - 1
        self["sequences"] = self["B"] * count

    def tree(self, parents: Any, cu_seqlens: Any, **excluded: Any) -> None:
        """Checks `parents`, if there are any, once `packing` has seen `cu_seqlens`."""
        check_tree_alone(parents, cu_seqlens, **excluded)
        if parents is None:
            return
        dtype_of("parents", parents)
        self["N"], is_flat = self["N+1"] - 1, len(parents.shape) == 1 and self["B"] == 1
        self.integers("parents", parents, "N" if is_flat else "B N")
        if (values := host_values(parents)) is None:
            return
        if (is_bad := (values < -1) | (values >= np.arange(values.shape[-1]))).any():
            raise ValueError(
                "parents must name a sequence that is earlier in the row, or be -1 for a root, got "
                f"{values[is_bad][0]} for sequence {np.argwhere(is_bad)[0, -1]}"
            )

    def shape(self, axes: str) -> tuple[Any, ...]:
        return tuple(self[axis] for axis in axes.split())


def dtype_of(name: str, array: Any) -> Any:
    """Returns the dtype, or raises for a non-array. Call it before reading an argument's shape."""
    if not (hasattr(array, "shape") and isinstance(getattr(array, "dtype", None), np.dtype)):
        raise TypeError(f"{name} must be an array, got {type(array).__name__}")
    return array.dtype


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if isinstance(value, jax.Array | np.ndarray) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{name} must be one of {listed}, got {value!r}{static_hint(value)}")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}{static_hint(value)}")


def check_count(name: str, value: Any, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an int, got {value!r}{static_hint(value)}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")


def check_number(name: str, value: Any) -> None:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}{static_hint(value)}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value}")


def check_epsilon(eps: Any) -> None:
    check_number("eps", eps)
    if eps < 0:
        raise ValueError(f"eps must not be negative, got {eps}")


def check_lower_bound(lower_bound: Any) -> None:
    if lower_bound is not None:
        check_number("lower_bound", lower_bound)
        if lower_bound >= 0:
            raise ValueError(f"lower_bound must be negative, got {lower_bound}")


def check_mask_shape(shape: tuple[Any, ...], batch: Any, length: Any) -> None:
    if len(shape) < 2 or shape[1:-1] not in ((), (1, 1)) or shape[0] != batch or shape[-1] < length:
        raise ValueError(
            f"attention_mask must have shape [B={batch}, S] or [B={batch}, 1, 1, S] with "
            f"S ≥ T={length}, got {list(shape)}"
        )


def check_mask(mask: Any, batch: Any, length: Any) -> None:
    if jnp.issubdtype(dtype_of("attention_mask", mask), jnp.complexfloating):
        raise TypeError(f"attention_mask must be bool or hold 0 and 1, got {mask.dtype}")
    check_mask_shape(tuple(mask.shape), batch, length)
    values = host_values(mask)
    if values is None or values.size == 0:
        return
    if (other := values[(values != 0) & (values != 1)]).size:
        raise ValueError(f"attention_mask must hold only 0 and 1, got {other[0]}")
    if jnp.issubdtype(values.dtype, jnp.floating) and not values.any():
        raise ValueError(
            "attention_mask must have 1 for a real token, and got only float zeros, like an "
            "additive mask without padding. Pass `mask == 0` for an additive mask, or a bool mask "
            "to hide every token."
        )


def check_mask_without_cache(columns: Any, length: Any) -> None:
    """Columns beyond the call's tokens are those of earlier calls, and there were none."""
    if columns > length:
        raise ValueError(
            f"without a cache, attention_mask must have a column for each of the T={length} "
            f"tokens and no more, got {columns}"
        )


def check_segments_alone(segment_ids: Any, cu_seqlens: Any, **others: Any) -> None:
    """Refuses the arguments that segment ids exclude."""
    given = [name for name, x in (others | {"cu_seqlens": cu_seqlens}).items() if x is not None]
    if segment_ids is not None and given:
        raise ValueError(
            f"segment_ids and {given[0]} cannot both be given. The ids alone say where sequences "
            "and padding are. Where states are in a pool or cross devices, pass only the offsets "
            "from cu_seqlens_from_segment_ids."
        )


def check_tree_alone(parents: Any, cu_seqlens: Any, **excluded: Any) -> None:
    if parents is None:
        return
    if cu_seqlens is None:
        raise ValueError("parents needs cu_seqlens too, which say where each sequence lies")
    if given := [name for name, x in excluded.items() if x is not None]:
        raise ValueError(f"parents and {given[0]} cannot both be given")


def check_groups(sizes: Sizes, name: str) -> None:
    if sizes["Hk"] == 0 or sizes["Hv"] % sizes["Hk"] != 0:
        raise ValueError(
            f"{name}'s heads must be a multiple of k's, got Hv={sizes['Hv']} and Hk={sizes['Hk']}"
        )


def static_hint(value: Any) -> str:
    return " (under jit, make it a static argument)" if isinstance(value, jax.Array) else ""


def as_arrays(*values: Any) -> tuple[Any, ...]:
    """Gives NumPy arrays the dtype that JAX would, and leaves the rest for the checks."""
    return tuple(
        x.astype(jax.dtypes.canonicalize_dtype(x.dtype), copy=False)
        if isinstance(x, np.ndarray) and jnp.issubdtype(x.dtype, jnp.floating)
        else x
        for x in values
    )


def host_values(array: Any, *, wait: bool = False) -> np.ndarray | None:
    """An array's values, if it is not traced. Those on a GPU are read only with `wait`."""
    if isinstance(array, np.ndarray):
        return array
    if not isinstance(array, jax.Array) or isinstance(array, jax.core.Tracer):
        return None
    may_read = wait or all(d.platform == "cpu" for d in array.devices())
    return np.asarray(array) if array.is_fully_addressable and may_read else None


def _check_offsets(offsets: np.ndarray | None, length: int) -> None:
    if offsets is None or offsets.size == 0:
        return
    if offsets.min() < 0 or offsets.max() > length:
        outside = offsets.min() if offsets.min() < 0 else offsets.max()
        raise ValueError(f"cu_seqlens must lie between 0 and T={length}, got {outside}")
    before, after = offsets[..., :-1], offsets[..., 1:]
    if (falls := after < before).any():
        raise ValueError(
            f"cu_seqlens must never decrease, got {after[falls][0]} after {before[falls][0]}"
        )


def as_int32(indices: Any) -> Any:
    """Indices as int32. One that does not fit saturates, and so stays out of range."""
    if indices.dtype == jnp.int32:
        return indices
    own, wanted = jnp.iinfo(indices.dtype), jnp.iinfo(jnp.int32)
    bounds = np.array([max(own.min, wanted.min), min(own.max, wanted.max)], indices.dtype)
    return indices.clip(*bounds).astype(jnp.int32)


def by_row(batch: int, cu_seqlens: Any, *per_sequence: Any) -> tuple[Any, ...]:
    """Offsets as `[B, N + 1]` and other arrays as `[B, N, ...]`, as the primitives take them."""
    count = sequences_in_row(cu_seqlens)
    return (
        None if cu_seqlens is None else as_int32(cu_seqlens).reshape(batch, count + 1),
        *(x if x is None else x.reshape(batch, count, *x.shape[1:]) for x in per_sequence),
    )


def parents_by_row(batch: int, parents: Any) -> Any:
    return None if parents is None else as_int32(parents).reshape(batch, parents.shape[-1])


def by_sequence(states: Any) -> Any:
    """`[B, N, ...]` states from a primitive as `[B·N, ...]`, or None."""
    return (
        None if states is None else states.reshape(math.prod(states.shape[:2]), *states.shape[2:])
    )


def sequences_in_row(offsets: Any) -> int:
    """N, for offsets of N + 1 columns. A row without any is one sequence."""
    return 1 if offsets is None else offsets.shape[-1] - 1
