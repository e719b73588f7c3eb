"""Reading every take once: what the set holds, and which of its files disagree."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from common.data import cache
from common.data.takes.audio import RATE, Recording, SoundFile
from common.data.takes.layouts import DESCRIPTION, Files, Folder, open_folder
from common.data.takes.settings import TakeSettings
from common.data.takes.tables import Motion
from common.errors import Refusal
from common.text import printable, some_of

_USUAL_RATES = (
    10,
    12,
    15,
    20,
    24,
    25,
    30000 / 1001,
    30,
    48,
    50,
    60000 / 1001,
    60,
    90,
    100,
    120,
    240,
)
_MOST_LISTED = 20
_SILENCE = 1e-4


@dataclass(frozen=True)
class Take:
    name: str
    recording: Recording
    frames: int


@dataclass
class Survey:
    """`problems` pairs a file with what is wrong with it. Its take is not among `takes`."""

    origin: str
    takes: list[Take] = field(default_factory=list)
    fps: float = 30.0
    names: list[str] = field(default_factory=list)
    fingerprint: str = ""
    is_original: bool = False
    fps_source: str = "given"
    converted: Counter[str] = field(default_factory=Counter)
    ignored: list[str] = field(default_factory=list)
    problems: list[tuple[str, str]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def summary(self) -> str:
        minutes = sum(take.frames for take in self.takes) / self.fps / 60
        return (
            f"{self.origin}: {len(self.takes):,} take(s), {minutes:.1f} min of "
            f"{len(self.names)} channels at {self.fps:.5g} fps ({self.fps_source})"
        )

    def describe(self, split: dict[str, list[str]]) -> dict[str, str]:
        """Lines by topic. `split` has the takes' names by their use."""
        converted = ", ".join(f"{count:,} {what}" for what, count in self.converted.items())
        rows = {use.capitalize(): some_of(names) for use, names in split.items()}
        rows |= {"Converted": converted, "Ignored": some_of(self.ignored)}
        return {topic: text for topic, text in rows.items() if text}

    def require_usable(self) -> None:
        lines = [f"  {printable(file)}: {why}" for file, why in self.problems]
        if more := lines[_MOST_LISTED:]:
            lines[_MOST_LISTED:] = [
                f"  and {len(more):,} more; `anyrank data check --json` has all"
            ]
        if lines:
            raise Refusal(
                "\n".join([f"These files in {self.origin} cannot be used:", *lines]),
                "Repair them or move them away. For lengths, see data.fps and data.tolerance.",
            )
        if not self.takes:
            raise Refusal(
                f"{self.origin} holds no takes.",
                "Put each NAME.wav or NAME.flac beside its NAME.npy or NAME.csv; "
                "`anyrank data example DIR` writes such a folder.",
            )


@dataclass
class _Candidate:
    name: str
    file: str
    recording: SoundFile
    motion: Motion


def survey_takes(path: Path, settings: TakeSettings) -> tuple[Survey, list[np.ndarray]]:
    """Also each take's motion, in which a missing frame is NaN throughout."""
    folder = open_folder(path, settings)
    survey = Survey(str(path), is_original=folder.is_original, ignored=folder.ignored)
    read = (_read(folder, name, files, survey) for name, files in folder.takes.items())
    candidates = [candidate for candidate in read if candidate]
    if not candidates:
        return survey, []
    fps, names = folder.described()
    survey.names = _channel_names(candidates, names, path)
    survey.fps, survey.fps_source = _frame_rate(candidates, settings.fps, fps)
    motions = []
    for candidate in candidates:
        try:
            values = _conformed(candidate, survey, settings.tolerance)
        except ValueError as error:
            survey.problems.append((candidate.file, str(error)))
            continue
        if np.isnan(values).all():
            survey.warnings.append(f"Left out {candidate.file}: every frame lacks a value.")
            continue
        _count_conversions(candidate, values, survey)
        survey.takes.append(Take(candidate.name, candidate.recording, len(values)))
        motions.append(values)
    sounds = [take.recording.identity for take in survey.takes]
    survey.fingerprint = cache.key_of(sounds, list(map(cache.digest_of_array, motions)))
    return survey, motions


def _read(folder: Folder, name: str, files: Files, survey: Survey) -> _Candidate | None:
    first = folder.name_of([*files.motions, *files.sounds][0])
    if not files.sounds and not name.count("/") and first.lower().endswith(".csv"):
        # Perhaps a list of the takes.
        survey.warnings.append(f"Ignored {first}, which has no recording of its name.")
        survey.ignored.append(first)
        return None
    if len(files.sounds) != 1 or not files.motions:
        lack = "motion" if files.sounds else "recording"
        why = "several recordings have this name" if files.sounds[1:] else f"no {lack} has its name"
        survey.problems.append((first, why))
        return None
    # A sample comes as both; the array loses no digits.
    file, *others = sorted(files.motions, key=lambda path: path.suffix.lower() != ".npy")
    survey.ignored += map(folder.name_of, others)
    recording = motion = None
    try:
        recording = SoundFile(files.sounds[0])
    except Refusal as refusal:
        if "pip install" in refusal.remedy:
            raise
        survey.problems.append((folder.name_of(files.sounds[0]), refusal.cause.rstrip(".")))
    try:
        motion = folder.read_motion(file)
        if not motion.values.size:
            raise ValueError("it has no channels" if len(motion.values) else "it has no frames")
    except (OSError, ValueError) as error:
        survey.problems.append((folder.name_of(file), str(error)))
        return None
    return _Candidate(name, folder.name_of(file), recording, motion) if recording else None


def _channel_names(
    candidates: list[_Candidate], described: list[str] | None, path: Path
) -> list[str]:
    """Those that most takes have."""
    ((width, _),) = Counter(c.motion.values.shape[1] for c in candidates).most_common(1)
    named = [c.motion.names for c in candidates if c.motion.names and len(c.motion.names) == width]
    if described and len(described) != width:
        raise Refusal(
            f"{path / DESCRIPTION} names {len(described)} channels, but the takes have {width}.",
            "Correct it, or remove it. Arrays are [frames, channels].",
        )
    votes = Counter(map(frozenset, named))
    usual = max(named, key=lambda names: votes[frozenset(names)], default=None)
    return described or usual or unnamed(width)


def unnamed(channels: int) -> list[str]:
    return [f"channel_{n}" for n in range(channels)]


def _frame_rate(
    candidates: list[_Candidate], given: float | None, described: float | None
) -> tuple[float, str]:
    if given or described:
        return given or described or 0, "data.fps" if given else DESCRIPTION
    stated = [c.motion.fps for c in candidates if c.motion.fps]
    rates = sorted(stated or [len(c.motion.values) / c.recording.seconds for c in candidates])
    rate = rates[len(rates) // 2]
    # A frame more or less must not make 29.97 of 30.
    frames = max(len(c.motion.values) for c in candidates)
    slack = 1e-4 if stated else 2 / frames
    near = [usual for usual in _USUAL_RATES if abs(rate / usual - 1) <= max(slack, 0.01)]
    whole = [u for u in near if u == round(u) and abs(rate / u - 1) <= slack]
    nearest = min(whole or near, key=lambda usual: abs(usual - rate), default=round(rate, 3))
    return float(nearest), "as the files say" if stated else "judging by the lengths"


def _conformed(candidate: _Candidate, survey: Survey, tolerance: float) -> np.ndarray:
    values, names, seconds = (
        candidate.motion.values,
        candidate.motion.names,
        candidate.recording.seconds,
    )
    if values.shape[1] != len(survey.names):
        hint = "; is it transposed?" if len(values) == len(survey.names) else ""
        raise ValueError(f"{values.shape[1]} channels, where others have {len(survey.names)}{hint}")
    if names and names != survey.names:
        if lacking := [name for name in survey.names if name not in names]:
            raise ValueError(f"it has no column {some_of(lacking)}")
        values = values[:, [names.index(name) for name in survey.names]]
    if abs(len(values) / survey.fps - seconds) > tolerance + 1 / survey.fps:
        raise ValueError(
            f"{len(values):,} frames are {len(values) / survey.fps:.2f} s at {survey.fps:.5g} fps, "
            f"but the sound lasts {seconds:.2f} s"
        )
    if survey.fps < 1 or (values.shape[1] > 5 * len(values) and survey.fps < 5):
        raise ValueError(f"only {len(values)} frames in {seconds:.1f} s; is it transposed?")
    with np.errstate(over="ignore"):
        values = values.astype(np.float32, order="C")
    values[~np.isfinite(values).all(1)] = np.nan
    return values


def _count_conversions(candidate: _Candidate, values: np.ndarray, survey: Survey) -> None:
    recording = candidate.recording
    survey.converted += Counter(
        {
            f"resampled from {recording.rate} Hz": recording.rate != RATE,
            "missing frames": int(np.isnan(values[:, 0]).sum()),
        }
    )
    if recording.peak < _SILENCE:
        survey.warnings.append(f"The sound of {printable(candidate.name)} is silent.")
