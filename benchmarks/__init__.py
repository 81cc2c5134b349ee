"""Times q7x2 beside the peers that are installed. Run `python -m benchmarks --help`."""

import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch needs the card too.
os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")  # For a model of 27B.
os.environ.setdefault("FLA_FLASH_QLA", "0")  # Or FLA would hand its work to FlashQLA.
