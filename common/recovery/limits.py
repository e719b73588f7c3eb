"""How long anything is waited for. It all follows from `hang_timeout`."""

from dataclasses import dataclass


@dataclass
class Limits:
    hang: float

    @property
    def abort(self) -> float:
        """For a rank and its card to come free, once its collectives are broken off."""
        return min(max(self.hang, 10), 60)

    @property
    def longest(self) -> float:
        """For work that may rightly outlast a hang, and so for a roll call that awaits it."""
        return 12 * self.hang
