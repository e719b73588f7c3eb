"""The checkpoints of a run: choosing among them, and keeping their number bounded."""

import itertools
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from common.errors import Refusal
from common.files import remove_atomically
from common.runs import manifest, scores
from common.runs.frozen import prune_frozen
from common.runs.lines import JsonLines
from common.runs.manifest import Damaged, Manifest
from common.runs.scores import ScoreHistory


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: Manifest
    # Why newer checkpoints were passed over.
    warnings: tuple[str, ...] = ()


class Checkpoints:
    def __init__(self, folder: Path, history: ScoreHistory | None = None) -> None:
        self.folder = folder
        self.history = history or ScoreHistory(folder.parent)
        # Gets a checkpoint's missing files from elsewhere; with True, all of them again.
        self.fetch: Callable[[Path, bool], None] | None = None
        # By what has vouched for them. For each, the newest checkpoint from no later is kept.
        self.sound_steps: dict[str, set[int]] = {}

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"

    def steps(self) -> list[int]:
        matches = (re.fullmatch(r"step-(\d{8,})", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(match[1]) for match in matches if match)

    def best_steps(self) -> list[int]:
        """One for each method of scoring that the run has used; the current one comes last."""
        return self.history.best_steps(self.steps())

    def choose(self, which: str = "latest", *, verify_files: bool = True) -> Checkpoint | None:
        """None only if the latest was asked for and nothing was ever saved."""
        if which == "latest":
            return self._latest(verify_files)
        if which == "best":
            return self._best(verify_files)
        number = which.removeprefix("step-")
        if not number.isdecimal():
            raise Refusal(f"--checkpoint is '{which}'.", "Use latest, best or a step number.")
        if int(number) not in self.steps():
            raise Refusal(f"{self.folder} holds no step {int(number)}.", self._listing())
        return _named(self.path(int(number)), verify_files, self._read)

    def set_aside_after(self, step: int) -> Path | None:
        """Move later checkpoints to where neither a resume nor pruning will find them."""
        later = [self.path(other) for other in self.steps() if other > step]
        if not later:
            return None
        aside = self.new_aside()
        # Oldest first: if this is interrupted, the newest is still in place.
        for path in later:
            path.rename(aside / path.name)
        return aside

    def new_aside(self) -> Path:
        names = (self.folder / f"set-aside-{number}" for number in itertools.count(1))
        (aside := next(name for name in names if not name.exists())).mkdir()
        return aside

    def prune(self, keep: int, healthy_steps: Collection[int] = ()) -> None:
        steps = self.steps()
        # Each save prunes, so only the newest few can be interim ones.
        regular = steps[:-4] + [step for step in steps[-4:] if not self._is_interim(step)]
        for step in sorted({*steps[:-1]} - {*regular[-keep:]} - self._precious(healthy_steps)):
            remove_atomically(self.path(step))
        prune_frozen(self.folder.parent, self.folder.glob("**/step-*"))

    def make_room(self, healthy_steps: Collection[int] = ()) -> int | None:
        """Remove the oldest that can be spared, and return its step."""
        with suppress(Refusal):
            if whole := self._latest(verify_files=True):
                spare = {*self.steps()} - {whole.manifest.step} - self._precious(healthy_steps)
                for step in sorted(spare)[:1]:
                    remove_atomically(self.path(step))
                    return step
        return None

    def copy_scores(self) -> None:
        """Each checkpoint keeps its own, so that the best is known without the run's history."""
        history = self.history.read()
        for step in self.steps():
            own = JsonLines(self.path(step) / scores.FILE_NAME)
            for record in [r for r in history if r.get("step") == step and r not in own.read()]:
                own.append(record)

    def _precious(self, healthy_steps: Collection[int]) -> set[int]:
        """A healthy step's loss vouches for the state before it, and usually for that after it."""
        steps = self.steps()
        limits = (step - back for step in healthy_steps for back in (0, 1))
        before = ([step for step in steps if step <= limit][-1:] or steps[:1] for limit in limits)
        vouched = itertools.chain(*self.sound_steps.values())
        sound = ([step for step in steps if step <= limit][-1:] for limit in vouched)
        return {*self.best_steps(), *itertools.chain(*before, *sound)}

    def _best(self, verify_files: bool) -> Checkpoint:
        ranked, steps = self.history.ranked(), self.steps()
        if not ranked:
            raise Refusal(
                "No checkpoint of this run has a score, so none is the best.",
                "Train with scores.every or run.evaluate(best=...), or choose latest or a step. "
                + self._listing(),
            )
        best, saved = ranked[0], next((e for e in ranked if e.step in steps), None)
        warnings: tuple[str, ...] = ()
        if saved and (best.step or 0) > steps[-1]:
            warnings = (f"Step {best.step} has the best score, but is not saved yet.",)
        elif not saved or saved.badness != best.badness:
            other = (
                f"Step {saved.step} is the best that is saved: {saved.describe()}. "
                if saved
                else ""
            )
            raise Refusal(
                f"The best checkpoint, of step {best.step} ({best.describe()}), is gone or has "
                "not been saved.",
                f"{other}Choose one by its step. {self._listing()}",
            )
        assert saved and saved.step
        return replace(_named(self.path(saved.step), verify_files, self._read), warnings=warnings)

    def _is_interim(self, step: int) -> bool:
        with suppress(Damaged, Refusal):
            return Manifest.read(self.path(step), verify_files=False).interim
        return False

    def _latest(self, verify_files: bool) -> Checkpoint | None:
        warnings: list[str] = []
        for path in map(self.path, reversed(self.steps())):
            try:
                return Checkpoint(path, self._read(path, verify_files=verify_files), (*warnings,))
            except Damaged as damage:
                warnings.append(f"{path} is damaged: {damage}.")
        if warnings:
            raise Refusal(
                "\n".join(["No checkpoint is whole.", *warnings]),
                "Restore one from a backup, or start again in another --run-dir.",
            )
        return None

    def _read(self, path: Path, *, verify_files: bool) -> Manifest:
        if self.fetch and verify_files:
            self.fetch(path, False)
            with suppress(Damaged):
                return Manifest.read(path, verify_files=True)
            self.fetch(path, True)
        return Manifest.read(path, verify_files=verify_files)

    def _listing(self) -> str:
        return f"Saved steps: {', '.join(map(str, self.steps())) or 'none'}."


def find_checkpoint(path: Path, which: str = "latest") -> Checkpoint:
    """A verified checkpoint, from the path of a run or of one checkpoint."""
    if (path / manifest.FILE_NAME).is_file():
        return _named(path, verify_files=True)
    if checkpoint := Checkpoints(path / "checkpoints").choose(which):
        return checkpoint
    raise Refusal(
        f"{path} holds no checkpoint." if path.exists() else f"{path} does not exist.",
        "Name a run folder that has saved at least once, or one of its checkpoints.",
    )


def _named(
    path: Path, verify_files: bool, read: Callable[..., Manifest] = Manifest.read
) -> Checkpoint:
    try:
        return Checkpoint(path, read(path, verify_files=verify_files))
    except Damaged as damage:
        raise Refusal(
            f"{path} is damaged: {damage}.", "Choose another, or --checkpoint latest."
        ) from None
