"""Motion as BVH: a hierarchy of joints, and a row of their channels for each frame."""

import io
import re
from typing import Any

import numpy as np

from common.extras import import_extra
from common.text import WINDOWS, decode_text, printable
from trainers.audio2motion.data.tables import Motion

_MOTION = re.compile(r"^[ \t]*MOTION\s+Frames:\s*(\d+)\s+Frame\s+Time:\s*(\S+)", re.MULTILINE)
_USUAL_RATES = (24, 25, 30, 50, 60, 90, 100, 120, 240)
_LONGEST_HIERARCHY = 1 << 20


def parse_bvh(raw: bytes, encoding: str = WINDOWS) -> Motion:
    """Channels are named like Hips.Zrotation. A ValueError says what is wrong."""
    text = io.StringIO(decode_text(raw, encoding), newline=None).read()
    if not (found := _MOTION.search(text[:_LONGEST_HIERARCHY])):
        raise ValueError("it is no BVH file: it lacks MOTION, Frames and Frame Time")
    skeleton = text[: found.start()].strip() + "\n"
    try:
        joints = _joints_in(skeleton)
        names = [
            printable(f"{' '.join(j.value[1:])}.{c}") for j in joints for c in j["CHANNELS"][1:]
        ]
    except (LookupError, TypeError, AttributeError, StopIteration, RecursionError):
        raise ValueError("its hierarchy cannot be understood") from None
    rows = text[found.end() :].strip()
    values = np.loadtxt(io.StringIO(rows), ndmin=2) if rows else np.empty((0, len(names)))
    # Exporters miscount by a frame or two. A file that lacks more has been cut short.
    miscount = abs(int(found[1]) - len(values))
    if miscount > max(2, len(values) / 100) or not values.shape[1] == len(names) == len(set(names)):
        raise ValueError(
            f"it declares {found[1]} frames of {len(set(names))} distinct channels, "
            f"but has {len(values)} of {values.shape[1]}"
        )
    if not 0.001 <= (period := float(found[2])) <= 60:
        raise ValueError(f"its frame time is {period:g} s")
    # 0.0333 stands for a thirtieth.
    digits = len(found[2].partition(".")[2])
    usual = (
        r for r in (*_USUAL_RATES, round(1 / period)) if r and abs(1 / r - period) < 10**-digits
    )
    fps = min(usual, key=lambda r: (r not in _USUAL_RATES, abs(1 / r - period)), default=1 / period)
    warnings = ("the count after Frames is slightly off, so the rows were counted",) * bool(
        miscount
    )
    return Motion(values, names, fps, skeleton=skeleton, warnings=warnings)


def format_bvh(values: np.ndarray, skeleton: str, fps: float) -> str:
    rows = "".join(
        " ".join(np.format_float_positional(x, trim="0") for x in row) + "\n" for row in values
    )
    return f"{skeleton}MOTION\nFrames: {len(values)}\nFrame Time: {1 / fps:.8f}\n{rows}"


def bones_of(skeleton: str, values: np.ndarray) -> np.ndarray:
    """[frames, bones, 2, 3]: where each begins and ends."""
    rotation = import_extra("scipy.spatial.transform", "audio", "Drawing a skeleton").Rotation
    columns, poses, bones = iter(values.T.astype(float)), dict[Any, Any](), []
    origin = np.zeros((len(values), 3)), rotation.identity(len(values))
    for joint in _joints_in(skeleton):
        (start, outer), turn = poses.get(joint.parent, origin), origin[1]
        offset = origin[0] + np.array(joint["OFFSET"], float)
        for channel, column in zip(joint["CHANNELS"][1:], columns, strict=False):
            if channel.lower().endswith("position"):
                offset[:, "xyz".index(channel[0].lower())] = column
            else:
                turn = turn * rotation.from_euler(channel[0].lower(), column[:, None], degrees=True)
        place, turn = poses[joint] = start + outer.apply(offset), outer * turn
        bones.append([start if joint.parent in poses else place, place])
        for end in joint.filter("End"):
            bones.append([place, place + turn.apply(np.array(end["OFFSET"], float))])
    return np.array(bones).transpose(2, 0, 1, 3)


def _joints_in(skeleton: str) -> list[Any]:
    bvh = import_extra("bvh", "audio", "Reading BVH")
    # The library expects each brace on a line of its own, and no line of spaces.
    lines = re.sub("([{}])", r"\n\1\n", skeleton).splitlines()
    return bvh.Bvh("".join(f"{line}\n" for line in lines if line.strip())).get_joints()
