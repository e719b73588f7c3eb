"""What the doctor says, as plain text that is fit for a bug report."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from common.credentials import without_credentials

NETWORK_REMEDY = (
    "Set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to an interface that joins all nodes."
)


@dataclass(frozen=True)
class Finding:
    """With a remedy, it is a problem."""

    topic: str
    text: str
    remedy: str | None = None
    is_skipped: bool = False

    def __str__(self) -> str:
        verdict = "PROBLEM" if self.remedy else "skipped" if self.is_skipped else "ok"
        lines = [*self.text.splitlines(), *(self.remedy or "").splitlines()]
        return f"{verdict:8}{self.topic:12}" + f"\n{'':20}".join(without_credentials(lines))


def by_topic(findings: Iterable[Finding]) -> list[Finding]:
    """What several ranks found alike is said once."""
    distinct = list(dict.fromkeys(findings))
    topics = list(dict.fromkeys(finding.topic for finding in distinct))
    return sorted(distinct, key=lambda finding: topics.index(finding.topic))


def nearest_existing(folder: Path) -> Path:
    """The doctor leaves no folder behind, so it tries this one in the place of `folder`."""
    return next(path for path in (folder, *folder.absolute().parents) if path.exists())
