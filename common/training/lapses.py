"""Changes of settings that a resume would drop, because its checkpoint is older than they are."""

from collections.abc import Iterator

from common.runs.folder import RunFolder
from common.settings.layers import as_layer, show
from common.training.plan import NOT_INHERITED
from common.training.session import Session


def lapsed_changes(folder: RunFolder, session: Session) -> Iterator[str]:
    now, changed = as_layer(session.settings), dict[str, object]()
    for attempt in folder.attempts:
        # An attempt that began here or earlier has undone what came after.
        changed = changed if attempt["step"] > session.progress.step else {}
        if attempt["step"] >= session.progress.step:
            changed |= {key: both[1] for key, both in (attempt.get("changes") or {}).items()}
    for key, value in changed.items():
        is_given = key in (*session.changes, *NOT_INHERITED, "steps", "trackers")
        if key in now and not is_given and show(now[key]) != show(value):
            yield (
                f"{key} was changed to {show(value)} after this checkpoint, and is "
                f"{show(now[key])} again. To keep that change, give it again."
            )
