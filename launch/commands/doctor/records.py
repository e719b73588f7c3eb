"""What the ranks tell the doctor. It goes through their output, so no disk need be shared."""

import json
import os
import sys
from dataclasses import dataclass
from typing import Any

_MARK = "anyrank-doctor "


@dataclass(frozen=True)
class Record:
    kind: str
    rank: int
    facts: dict[str, Any]

    def send(self) -> None:
        """In one short write, which srun and pipes do not mix with another rank's."""
        line = f"{_MARK}{json.dumps([self.kind, self.rank, self.facts])}\n"
        os.write(sys.stdout.fileno(), line.encode())

    @classmethod
    def in_line(cls, line: str) -> "Record | None":
        try:
            return cls(*json.loads(line.partition(_MARK)[2]))
        except (ValueError, TypeError):
            return None
