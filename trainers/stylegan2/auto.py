"""The values that `auto` stands for. They follow from the resolution and the batch alone."""

from typing import Any

from anyrank.pictures import PictureSettings

_AUTO = "auto"


def resolve_auto(values: dict[str, Any]) -> dict[str, Any]:
    """The original's rule depends on the number of GPUs. This is the batch that it gives eight."""
    data = values.get("data")
    given = data.get("resolution") if isinstance(data, dict) else getattr(data, "resolution", None)
    side = _count(given, PictureSettings().resolution)
    aspect = data.get("aspect") if isinstance(data, dict) else getattr(data, "aspect", None)
    across, _, down = str(aspect).partition(":")
    area = side**2 * _count(across, 1) / _count(down, 1)
    fits_one_gpu = max(1, min(4096 // side, 32))
    batch = _count(values.get("batch"), min(8 * fits_one_gpu, 64))
    # Eight processes get a share each, unless that would split a deviation group.
    most = min(fits_one_gpu, max(batch // 8, 4))
    widths = {"channel_base": 32768 if side >= 512 else 16384}
    rate = {"lr": 0.002 if side >= 1024 else 0.0025}
    meanings = {
        "batch": batch,
        "micro_batch": max(n for n in range(1, most + 1) if batch % n == 0 and _groups(n)),
        "generator": widths,
        "discriminator": widths,
        "g_optimizer": rate,
        "d_optimizer": rate,
        "r1": {"gamma": 0.0002 * area / batch},
        "ema": {"kimg": 10 * batch / 32},
    }
    return _filled(values, meanings)


def _groups(size: int) -> bool:
    """Whether minibatch deviation can split a micro-batch of this size into fours."""
    return size < 4 or size % 4 == 0


def _count(value: object, otherwise: int) -> int:
    """A value that is no count is reported by its own setting."""
    return int(str(value)) or otherwise if str(value).isdecimal() else otherwise


def _filled(values: dict[str, Any], meanings: dict[str, Any]) -> dict[str, Any]:
    filled = dict(values)
    for key in values.keys() & meanings.keys():
        if isinstance(values[key], dict) and isinstance(meanings[key], dict):
            filled[key] = _filled(values[key], meanings[key])
        elif values[key] == _AUTO:
            filled[key] = meanings[key]
    return filled
