"""Lets the tests' own copy of Flax import with the newest JAX.

Flax 0.12.12 asks a private table, which JAX 0.12.2 lacks, whether a type is a pytree. Users get an
earlier JAX through the `flax` extra, and `install-test` tries that. With this edit, no test has to
be skipped on the newest. It does nothing to a Flax that is without the import.
"""

from importlib import metadata
from pathlib import Path

BROKEN = "from jax._src.tree_util import _registry as JAX_PYTREE_REGISTRY\n"
MENDED = """class _PytreeTypes:
  def __contains__(self, kind):
    return jax.tree_util.default_registry.is_node(kind)


JAX_PYTREE_REGISTRY = _PytreeTypes()
"""

path = Path(str(metadata.distribution("flax").locate_file("flax/nnx/graphlib.py")))
if path.exists() and BROKEN in (source := path.read_text()):
    path.write_text(source.replace(BROKEN, MENDED))
    print(f"Mended one import of Flax {metadata.version('flax')}.")
