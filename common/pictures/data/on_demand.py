"""Pictures that are decoded at each use, where `data.cache` is off."""

import numpy as np

from common.errors import Failure
from common.pictures.data.decoding import decode
from common.pictures.data.inventory import Inventory
from common.pictures.data.sources.base import PictureSource
from common.pictures.data.survey import Reader, fetch


class DecodedOnDemand:
    """Stands in for the cache's array."""

    def __init__(self, source: PictureSource, inventory: Inventory) -> None:
        assert inventory.digests is not None
        self.source = source
        self.digests = inventory.digests
        self.channels = inventory.survey.channels
        self.readable = np.delete(np.arange(len(source)), list(inventory.survey.unreadable))

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        places = self.readable[indices].tolist()
        return np.stack(list(map(self._decode, places, self.source.readers(places))))

    def _decode(self, index: int, read: Reader) -> np.ndarray:
        digest, stored = fetch(read)
        if isinstance(stored, str) or not digest.startswith(self.digests[index].tobytes()):
            what = f"is no longer readable: {stored}" if isinstance(stored, str) else "has changed"
            raise Failure(
                f"{self.source.name(index)} in {self.source.path} {what}.",
                "Restore it on every node, then resume.",
            )
        return decode(stored, self.source.settings, self.channels).pixels
