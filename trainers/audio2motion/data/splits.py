"""Which frames are for training, for validation and for testing."""

from dataclasses import dataclass

from anyrank import Refusal
from common.settings.layers import suggestion
from common.text import printable, some_of
from trainers.audio2motion.data.settings import AUTO, TakeSettings
from trainers.audio2motion.data.survey import Survey

_ORIGINAL_TEST, _ORIGINAL_VALIDATION = 4, 2


@dataclass(frozen=True)
class Stretch:
    """Consecutive frames of the take with that index."""

    take: int
    frames: range


@dataclass(frozen=True)
class Split:
    training: list[Stretch]
    validation: list[Stretch]
    test: list[Stretch]

    def names(self, survey: Survey) -> dict[str, list[str]]:
        def name(stretch: Stretch) -> str:
            take, frames = survey.takes[stretch.take], stretch.frames
            part = f" (frames {frames.start} to {frames.stop - 1})"
            return printable(take.name) + ("" if len(frames) == take.frames else part)

        return {use: list(map(name, stretches)) for use, stretches in vars(self).items()}


def split_takes(survey: Survey, settings: TakeSettings) -> Split:
    rest = {take.name: Stretch(n, range(take.frames)) for n, take in enumerate(survey.takes)}
    test, validation = (_take_named(rest, settings, use) for use in ("test", "validation"))
    training = list(rest.values())
    is_published = survey.is_original and len(survey.takes) > _ORIGINAL_TEST + _ORIGINAL_VALIDATION
    if is_published and settings.test == AUTO:
        training, test = training[:-_ORIGINAL_TEST], training[-_ORIGINAL_TEST:]
    if is_published and settings.validation == AUTO:
        training, validation = training[:-_ORIGINAL_VALIDATION], training[-_ORIGINAL_VALIDATION:]
    elif training and settings.validation == AUTO:
        training, validation = _split_off(training, settings.held_out)
    if not training:
        raise Refusal("No take is left to train on.", "Name fewer in data.validation or data.test.")
    return Split(training, validation, test)


def _take_named(rest: dict[str, Stretch], settings: TakeSettings, use: str) -> list[Stretch]:
    names = getattr(settings, use)
    names = [] if names == AUTO else list(dict.fromkeys(names))
    for name in names:
        if name not in rest:
            raise Refusal(
                f"data.{use} names '{name}', which is no take.{suggestion(name, rest)}",
                f"Choose from {some_of(list(rest))}.",
            )
    return [rest.pop(name) for name in names]


def _split_off(stretches: list[Stretch], share: float) -> tuple[list[Stretch], list[Stretch]]:
    """The last takes whole, unless those would be over twice the share."""
    count, total = max(1, int(share * len(stretches))), sum(len(s.frames) for s in stretches)
    if sum(len(s.frames) for s in stretches[-count:]) <= 2 * share * total:
        return stretches[:-count], stretches[-count:]
    *others, last = stretches
    cut = len(last.frames) - max(1, int(share * total))
    if cut <= 0:
        return others, [last]
    return [*others, Stretch(last.take, last.frames[:cut])], [Stretch(last.take, last.frames[cut:])]
