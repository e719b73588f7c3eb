"""A skeleton's Euler angles, in degrees, as curves that a model can learn.

A pose can be written in many ways: with whole turns added to any angle, and as its twin, which is
(a + 180, 180 - b, c + 180). This module only chooses among these, so it never changes a pose.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

_TWIN_SIGNS = np.array([1, -1, 1])
_MOST_COMPARED = 200
_BINS = 36
_LOCKED_WITHIN = 1e-3


class Joint(NamedTuple):
    """How a model has a joint's angles. Each list has a number for each of its `columns`."""

    columns: list[int]
    # 1 for axes in the order XYZ, YZX or ZXY, -1 for the reverse, and 0 for fewer than three.
    handedness: int
    # Of a pose and its twin, the one nearer to this is used.
    pose: list[float]
    # Whole turns are taken off until the motion lies around this.
    centre: list[float]
    # Where the files' range of 360 degrees begins. None if the files needed no unwrapping.
    start: list[float] | None

    def turn(self, angles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The signs and offsets that bring a continuous stretch to the pose and the centre."""
        signs, offsets = np.ones(len(self.columns)), np.zeros(len(self.columns))
        if not len(seen := _some_frames(angles)):
            return signs, offsets
        if _apart(_twin(seen), self.pose).sum() < _apart(seen, self.pose).sum():
            seen, signs, offsets = _twin(seen), signs * _TWIN_SIGNS, offsets + 180
        return signs, offsets + 360 * np.round((self.centre - seen.mean(0)) / 360)

    def turned(self, angles: np.ndarray) -> np.ndarray:
        signs, offsets = self.turn(angles)
        return angles * signs + offsets


@dataclass(frozen=True)
class Angles:
    """The joints of a set of takes. All motion here is [frames, channels]."""

    joints: list[Joint] = field(default_factory=list)

    @classmethod
    def of(cls, facts: Mapping[str, Any]) -> "Angles":
        return cls([Joint(*joint) for joint in facts.get("angles", ())])

    @property
    def unwrapped(self) -> list[Joint]:
        return [joint for joint in self.joints if joint.start]

    def turn(self, window: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each channel's sign and offset, by which a window forgets the turns before it."""
        signs, offsets = np.ones(window.shape[1]), np.zeros(window.shape[1])
        for joint in self.unwrapped:
            signs[joint.columns], offsets[joint.columns] = joint.turn(window[:, joint.columns])
        return signs, offsets

    def turned(self, window: np.ndarray) -> np.ndarray:
        if not self.unwrapped:
            return window
        signs, offsets = self.turn(window)
        return (window * signs + offsets).astype(window.dtype)

    def adopted(self, motion: np.ndarray) -> np.ndarray:
        """Motion from elsewhere, written as these takes are."""
        motion = motion.astype(np.result_type(motion, np.float32))
        for joint in self.joints:
            angles = _continuous(motion[:, joint.columns], joint.handedness if joint.start else 0)
            motion[:, joint.columns] = joint.turned(angles)
        return motion

    def wrapped(self, motion: np.ndarray) -> np.ndarray:
        """The motion with its angles back in the range that the files have."""
        motion = motion.copy()
        for joint in self.unwrapped:
            angles = motion[:, joint.columns].astype(float)
            motion[:, joint.columns] = angles - 360 * ((angles - joint.start) // 360)
        return motion


def unwrap_takes(motions: list[np.ndarray], names: list[str]) -> Angles:
    """Make joints that wrap continuous and alike in all takes, in place. Others keep their bits."""
    joints = []
    for columns in _rotations_in(names):
        given = [motion[:, columns].astype(float) for motion in motions]
        axes = "".join(names[n].rpartition(".")[2][0].upper() for n in columns)
        handedness = (axes in "XYZXY") - (axes in "ZYXZY") if len(axes) == 3 else 0
        takes = [_continuous(angles, handedness) for angles in given]
        jumps = any((np.abs(new - old) > 90).any() for old, new in zip(given, takes, strict=True))
        if not jumps and any((np.nanmax(t, 0) - np.nanmin(t, 0) > 360).any() for t in takes):
            continue  # The files count this joint's turns themselves.
        frames = np.concatenate(given)
        low, high = np.nanmin(frames, 0), np.nanmax(frames, 0)
        start = np.where((low >= 0) & (high.max() > 180), 0, -180)
        joint = Joint(columns, handedness, _typical(frames), ((low + high) // 2).tolist(), None)
        centre = _centre(np.concatenate(list(map(joint.turned, takes))))
        moved = joint._replace(centre=((centre - start) % 360 + start).tolist())
        takes = list(map(moved.turned, takes))
        if jumps or _brings_together(given, takes):
            joint = moved._replace(start=start.tolist())
            for motion, take in zip(motions, takes, strict=True):
                motion[:, columns] = take
        joints.append(joint)
    return Angles(joints)


def jumping(motion: np.ndarray, names: list[str], are_unwrapped: bool) -> list[str]:
    """The channels that seem to wrap round, or that still leap after unwrapping."""
    steps = np.abs(np.diff(motion, axis=0))
    if are_unwrapped:
        limits = np.full(steps.shape, np.inf)
        for columns in _rotations_in(names):
            # Near gimbal lock, a small movement swings the outer angles.
            limits[:, columns] = np.where(_from_lock(motion[1:, columns])[:, None] < 10, 20, 90)
        jumps = (steps > limits).any(0)
    else:
        jumps = (steps > 330).any(0) & ~(np.abs(motion) > 360).any(0)
    return [names[n] for n in np.flatnonzero(jumps)]


def _rotations_in(names: list[str]) -> Iterator[list[int]]:
    joints: dict[str, list[int]] = {}
    for column, name in enumerate(names):
        joint, _, channel = name.rpartition(".")
        if "rotation" in channel.lower():
            joints.setdefault(joint, []).append(column)
    yield from joints.values()


def _continuous(angles: np.ndarray, handedness: int) -> np.ndarray:
    """With a handedness, frames in gimbal lock are also brought into line with those around."""
    angles, is_present = angles.astype(float), np.isfinite(angles).all(1)
    is_free = is_present.copy()
    if handedness:
        is_free &= _from_lock(angles) > _LOCKED_WITHIN
    rows = angles[is_free]
    # Files keep the middle angle within 90 degrees, so they go over to the twin where it passes.
    flips = 2 * _apart(_twin(rows[1:]), rows[:-1]) < _apart(rows[1:], rows[:-1])
    rows[1:] = np.where(flips.cumsum()[:, None] % 2, _twin(rows[1:]), rows[1:])
    angles[is_free] = np.unwrap(rows, period=360, axis=0)
    if len(rows) and len(locked := np.flatnonzero(is_present & ~is_free)):
        # The outer angles turn about one axis here, and files share the turn out arbitrarily.
        last = np.interp(locked, np.flatnonzero(is_free), angles[is_free, 2])
        signs = handedness * np.sign(180 - angles[locked, 1] % 360)
        angles[locked, 0] += signs * (angles[locked, 2] - last)
        angles[locked, 2] = last
    angles[is_present] = np.unwrap(angles[is_present], period=360, axis=0)
    return angles


def _from_lock(angles: np.ndarray) -> np.ndarray:
    """How far each frame is from gimbal lock, which takes three axes."""
    return np.abs(angles[:, 1] % 180 - 90) if angles.shape[1] == 3 else np.full(len(angles), 90)


def _twin(angles: np.ndarray) -> np.ndarray:
    return angles * _TWIN_SIGNS + 180 if angles.shape[-1] == 3 else angles


def _apart(angles: np.ndarray, others: np.ndarray | list[float]) -> np.ndarray:
    return np.abs((angles - others + 180) % 360 - 180).sum(-1)


def _some_frames(angles: np.ndarray) -> np.ndarray:
    present = angles[np.isfinite(angles).all(1)]
    return present[:: 1 + len(present) // _MOST_COMPARED].astype(float)


def _typical(frames: np.ndarray) -> list[float]:
    """The pose that is nearest to the others, however they are written."""
    seen = _some_frames(frames).round()
    distances = np.minimum(_apart(seen[:, None], seen), _apart(seen[:, None], _twin(seen)))
    return seen[distances.sum(1).argmin()].tolist()


def _centre(frames: np.ndarray) -> np.ndarray:
    """For each angle, the direction opposite the one that the motion keeps furthest from."""
    width, bins = 360 // _BINS, np.arange(_BINS)
    counts = [np.histogram(a[np.isfinite(a)] % 360, _BINS, (0, 360))[0] for a in frames.T]
    # Whole numbers, so that every machine breaks a tie in the same way.
    nearness = np.abs((bins[:, None] - bins) % _BINS - _BINS // 2) ** 6
    return (counts @ nearness).argmin(1) * width + width // 2 - 180


def _brings_together(given: list[np.ndarray], turned: list[np.ndarray]) -> bool:
    """Whether some two takes that lay far apart become neighbours, as those at 179 and -179 do."""
    before, after = (np.array([np.nanmean(t, 0) for t in takes]) for takes in (given, turned))
    return any(
        ((np.abs(before - old).sum(1) > 270) & (np.abs(after - new).max(1) < 90)).any()
        for old, new in zip(before, after, strict=True)
        if (old != new).any()
    )
