"""A compiled kernel."""

from typing import NamedTuple

from pallas_kernels.runtime.standalone import TensorMap


class Binary(NamedTuple):
    name: str
    image: bytes  # A cubin, or PTX.
    threads: int
    shared_bytes: int
    tensor_maps: tuple[TensorMap, ...] = ()  # Its last argument, if there are any.
