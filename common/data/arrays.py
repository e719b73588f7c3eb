"""Writing arrays."""

import io
from pathlib import Path

import numpy as np

from common.files import write_atomically


def save_array(values: np.ndarray, path: Path) -> None:
    encoded = io.BytesIO()
    np.save(encoded, values)
    write_atomically(path, encoded.getvalue())
