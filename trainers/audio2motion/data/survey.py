"""Reading every take once: what the set holds, and which of its files disagree."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from anyrank import Refusal
from common.data.cache import cache
from common.extras import import_extra
from common.text import printable, some_of
from trainers.audio2motion.data.agreement import (
    Candidate,
    channel_names,
    conformed,
    frame_rate,
    own_rate,
    resampled,
)
from trainers.audio2motion.data.angles import Angles, jumping, unwrap_takes
from trainers.audio2motion.data.audio import RATE, Recording, SoundFile
from trainers.audio2motion.data.layouts import DESCRIPTION, Files, Folder, open_folder
from trainers.audio2motion.data.settings import TakeSettings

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
    skeleton: str | None = None
    angles: Angles = field(default_factory=Angles)
    other_columns: list[str] = field(default_factory=list)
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
        rows = {"Channels": some_of(self.names, 8), "Not read": some_of(self.other_columns, 8)}
        rows |= {use.capitalize(): some_of(names) for use, names in split.items()}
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
                "Put each NAME.wav or NAME.flac beside its NAME.npy, .csv or .bvh; "
                "`anyrank data example DIR` writes such a folder.",
            )


def survey_takes(path: Path, settings: TakeSettings) -> tuple[Survey, list[np.ndarray]]:
    """Also each take's motion, in which a missing frame is NaN throughout."""
    folder = open_folder(path, settings)
    import_extra("soundfile", "audio", "Reading sound")
    survey = Survey(str(path), is_original=folder.is_original, ignored=folder.ignored)
    read = (_read(folder, name, files, survey) for name, files in folder.takes.items())
    candidates = [candidate for candidate in read if candidate]
    if not candidates:
        return survey, []
    fps, names = folder.described()
    survey.names = channel_names(candidates, names, path)
    if given := settings.fps or fps:
        survey.fps, survey.fps_source = given, "data.fps" if settings.fps else DESCRIPTION
    else:
        survey.fps, survey.fps_source = frame_rate(candidates, settings.tolerance)
    usable, motions = [], []
    for candidate in candidates:
        try:
            values = conformed(candidate, survey.names, survey.fps, settings)
        except ValueError as error:
            survey.problems.append((candidate.file, str(error)))
            continue
        if np.isnan(values).all():
            survey.warnings.append(f"Left out {candidate.file}: every frame lacks a value.")
            continue
        usable.append(candidate)
        motions.append(values)
        survey.skeleton = survey.skeleton or candidate.motion.skeleton
        survey.other_columns = list(
            dict.fromkeys([*survey.other_columns, *candidate.motion.others])
        )
    unwraps = bool(survey.skeleton) and settings.reader_version > 1
    if unwraps:
        survey.angles = unwrap_takes(motions, survey.names)
        survey.converted += Counter({"joint(s) unwrapped": len(survey.angles.unwrapped)})
    _warn_of_doubts(usable, motions, unwraps, survey)
    for n, candidate in enumerate(usable):
        motions[n] = resampled(motions[n], own_rate(candidate, survey.fps), survey.fps)
        _count_conversions(candidate, motions[n], survey)
        survey.takes.append(Take(candidate.name, candidate.recording, len(motions[n])))
    sounds = [take.recording.identity for take in survey.takes]
    survey.fingerprint = cache.key_of(sounds, list(map(cache.digest_of_array, motions)))
    return survey, motions


def _read(folder: Folder, name: str, files: Files, survey: Survey) -> Candidate | None:
    first = folder.name_of([*files.motions, *files.sounds][0])
    if not files.sounds and not name.count("/") and first.lower().endswith((".csv", ".tsv")):
        # Perhaps a list of the takes.
        survey.warnings.append(f"Ignored {first}, which has no recording of its name.")
        survey.ignored.append(first)
        return None
    if len(files.sounds) != 1 or not files.motions:
        lack = "motion (.npy, .csv or .bvh)" if files.sounds else "recording"
        why = "several recordings have this name" if files.sounds[1:] else f"no {lack} has its name"
        survey.problems.append((first, why))
        return None
    # A sample comes as both; the array loses no digits.
    file, *others = sorted(
        files.motions, key=lambda path: (path.suffix.lower() != ".npy", path.suffix)
    )
    survey.ignored += map(folder.name_of, others)
    recording = motion = None
    try:
        recording = SoundFile(files.sounds[0])
    except Refusal as refusal:
        survey.problems.append((folder.name_of(files.sounds[0]), refusal.cause.rstrip(".")))
    try:
        motion = folder.read_motion(file)
        if not motion.values.size:
            raise ValueError("it has no channels" if len(motion.values) else "it has no frames")
    except (OSError, ValueError) as error:
        survey.problems.append((folder.name_of(file), str(error)))
        return None
    return Candidate(name, folder.name_of(file), recording, motion) if recording else None


def _warn_of_doubts(
    candidates: list[Candidate], motions: list[np.ndarray], are_unwrapped: bool, survey: Survey
) -> None:
    """Each doubt is told once, with the files that raise it."""
    files: dict[str, list[str]] = {}
    channels: dict[str, None] = {}
    for candidate, motion in zip(candidates, motions, strict=True):
        for warning in candidate.motion.warnings:
            files.setdefault(warning, []).append(printable(candidate.file))
        channels |= dict.fromkeys(jumping(motion, survey.names, are_unwrapped))
    survey.warnings += [f"In {some_of(names)}, {warning}." for warning, names in files.items()]
    if not channels:
        return
    if are_unwrapped:
        why = "that unwrapping cannot remove, as at a cut or near gimbal lock"
        remedy = "Trim the take, or export the joint in another rotation order."
    else:
        why = "of about 360, which are learned as motion"
        remedy = "A new run with data.reader_version=2 unwraps BVH; unwrap other angles yourself."
    survey.warnings.append(f"There are jumps in {some_of(list(channels))} {why}. {remedy}")


def _count_conversions(candidate: Candidate, values: np.ndarray, survey: Survey) -> None:
    recording, rate = candidate.recording, own_rate(candidate, survey.fps)
    survey.converted += Counter(
        {
            f"resampled from {recording.rate} Hz": recording.rate != RATE,
            f"resampled from {rate:.5g} fps": rate != survey.fps,
            "with several audio channels": recording.channels > 1,
            "missing frames": int(np.isnan(values[:, 0]).sum()),
        }
    )
    if recording.peak < _SILENCE:
        survey.warnings.append(f"The sound of {printable(candidate.name)} is silent.")
