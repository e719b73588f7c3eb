"""The checkpoints of a run: choosing among them, and keeping their number bounded."""

import itertools
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from common.errors import Refusal
from common.files import remove_atomically
from common.runs import manifest, scores
from common.runs.frozen import prune_frozen
from common.runs.lines import JsonLines
from common.runs.listing import Listing, steps_in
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
        # These spare a save from reading all checkpoints. Only the thread that saves uses them.
        self._listed = Listing(folder)
        self._uncopied: set[int] | None = None
        self._keepers_of_frozen: list[Path] = []

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"

    def steps(self) -> list[int]:
        return steps_in(self.folder)

    def newest(self) -> int | None:
        """For the writer, between saves."""
        self._listed.refresh()
        return next(reversed(self._listed.steps), None)

    def best_steps(self) -> list[int]:
        """One for each method of scoring that the run has used; the current one comes last."""
        return self.history.best_steps(set(self.steps()))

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

    def note_saved(self, step: int) -> None:
        self._listed.add(step)
        self.copy_scores(step)

    def prune(self, keep: int, healthy_steps: Collection[int] = ()) -> None:
        listed = self._listed
        listed.refresh()
        # The count of folders does not show that one was put in the place of another.
        relied_on = {*listed.steps[-1:], *self._precious(healthy_steps)}
        if not all(self.path(step).exists() for step in relied_on):
            listed.refresh(insist=True)
        # Each save prunes, so only the newest few can be interim ones.
        steps = listed.steps
        interim = {step for step in steps[-4:] if self._is_interim(step)}
        regular = (step for step in steps if step not in interim)
        oldest = itertools.islice(regular, max(0, len(steps) - len(interim) - keep))
        for step in sorted({*oldest, *interim} - {*steps[-1:]} - self._precious(healthy_steps)):
            self._remove(step)
        self._keepers_of_frozen = prune_frozen(self.folder.parent, self._likely_keepers_first())

    def make_room(self, healthy_steps: Collection[int] = ()) -> int | None:
        """Remove the oldest that can be spared, and return its step."""
        with suppress(Refusal):
            if whole := self._latest(verify_files=True):
                self._listed.refresh(insist=True)
                spare = {*self._listed.steps} - {whole.manifest.step}
                for step in sorted(spare - self._precious(healthy_steps))[:1]:
                    self._remove(step)
                    return step
        return None

    def copy_scores(self, step: int) -> None:
        """Each checkpoint keeps its own, so that the best is known without the run's history."""
        # An earlier attempt may have been killed before it got to one.
        due = {step, *(self.steps() if self._uncopied is None else self._uncopied)}
        self._uncopied = set()
        for other in due:
            if (records := self.history.records_at(other)) and self.path(other).exists():
                own = JsonLines(self.path(other) / scores.FILE_NAME)
                for record in [r for r in records if r not in own.read()]:
                    own.append(record)
                if own.waiting:
                    self._uncopied.add(other)

    def _remove(self, step: int) -> None:
        with suppress(FileNotFoundError):
            remove_atomically(self.path(step))
        self._listed.remove(step)

    def _likely_keepers_first(self) -> Iterator[Path]:
        yield from map(self.path, self._listed.steps[-1:])
        yield from self._keepers_of_frozen
        # The newest of them will be pruned last.
        yield from sorted(self.folder.glob("**/step-*"), reverse=True)

    def _precious(self, healthy_steps: Collection[int]) -> set[int]:
        """A healthy step's loss vouches for the state before it, and usually for that after it."""

        def newest_until(limit: int) -> list[int]:
            end = bisect_right(steps, limit)
            return steps[max(0, end - 1) : end]

        steps = self._listed.steps
        limits = (step - back for step in healthy_steps for back in (0, 1))
        before = (newest_until(limit) or steps[:1] for limit in limits)
        sound = map(newest_until, itertools.chain(*self.sound_steps.values()))
        return {*self.history.best_steps(self._listed), *itertools.chain(*before, *sound)}

    def _best(self, verify_files: bool) -> Checkpoint:
        ranked, steps = self.history.ranked(), set(self.steps())
        if not ranked:
            raise Refusal(
                "No checkpoint of this run has a score, so none is the best.",
                "Train with scores.every or run.evaluate(best=...), or choose latest or a step. "
                + self._listing(),
            )
        best, saved = ranked[0], next((e for e in ranked if e.step in steps), None)
        warnings: tuple[str, ...] = ()
        if saved and (best.step or 0) > max(steps):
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
