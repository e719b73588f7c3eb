"""What previews, scores and `anyrank sample` need from a generator of pictures."""

import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from common.errors import Refusal
from common.runs.stored import GENERATOR
from common.settings.layers import suggestion
from common.text import some_of
from common.training.requests import SampleRequest

# Everything that decides one picture, as floats, so that two of them can be blended.
Inputs = tuple[Tensor, ...]


@dataclass(frozen=True)
class Subject:
    """What a group of samples shows: a class, something like an example, both or neither."""

    label: int | None = None
    folder: str = ""
    features: Tensor | None = None
    example: Tensor | None = None


class Portable(NamedTuple):
    """A module to export, some inputs by name, and the pictures that they should give."""

    module: nn.Module
    inputs: dict[str, Tensor]
    images: Tensor


class Sampler(ABC):
    """Takes over `generator`. `method` is recorded with scores."""

    def __init__(
        self, generator: nn.Module, class_names: Sequence[str], batch: int, device: torch.device
    ) -> None:
        self.generator = generator.to(device).eval().requires_grad_(False)
        self.class_names = list(class_names)
        self.batch = batch
        self.device = device
        self.method: dict[str, Any] = {}

    @abstractmethod
    def inputs(self, seed: int, index: int, subject: Subject) -> Inputs:
        """A function of its arguments alone."""

    def render(self, *inputs: Tensor) -> Tensor:
        """A batch of pictures in [-1, 1]."""
        return self.generator(*inputs)

    def blend(self, first: Inputs, second: Inputs, share: float) -> Inputs:
        return tuple(a.lerp(b, share) for a, b in zip(first, second, strict=True))

    def mix(self, first: Inputs, second: Inputs, rows: Sequence[int] | None) -> Inputs:
        """`first`, with those rows of its styles taken from `second`."""
        raise Refusal("This model has no styles to mix.", "Leave out --mixing.")

    def file_name(self, seed: int, index: int) -> str:
        return f"seed{seed}-{index:06d}.png"

    def parts(self) -> dict[str, nn.Module]:
        return {GENERATOR: self.generator}

    def portable(self, count: int) -> Portable:
        """For ONNX and torch.export. The first axis of each input is the batch, here of `count`."""
        stacked = self.stacked(self.examples(count))
        inputs = {f"input{n}": tensor for n, tensor in enumerate(stacked)}
        return Portable(Calling(self.generator, self.render), inputs, self.render(*stacked))

    def examples(self, count: int) -> list[Inputs]:
        subjects = self.classes()
        return [self.inputs(0, n, subjects[n % len(subjects)]) for n in range(count)]

    def take_request(self, request: SampleRequest) -> None:
        """Called before `anyrank sample` generates: the place to read the trainer's own flags."""
        return

    def subjects(self, request: SampleRequest) -> list[Subject]:
        if request.like:
            raise Refusal("This model takes no example pictures.", "Only icgan runs have --like.")
        return self.classes(request.classes)

    def classes(self, wanted: Sequence[str] = ()) -> list[Subject]:
        """The classes given by name or number; all of them if none is given."""
        names = self.class_names
        if wanted and not names:
            raise Refusal("This model has no classes.", "Leave out --class.")
        # Where the names are themselves numbers, positions would be ambiguous.
        numbered = any(name.isdecimal() for name in names)
        known = {name: n for n, name in enumerate(names)}
        known |= {} if numbered else {str(n): n for n in range(len(names))}
        for name in wanted:
            if name not in known:
                by_number = "" if numbered else f", or a number from 0 to {len(names) - 1}"
                raise Refusal(
                    f"There is no class '{name}'.{suggestion(name, names)}",
                    f"Give a name ({some_of(names)}){by_number}.",
                )
        labels = [known[name] for name in wanted] or range(len(names))
        return [Subject(label, folder_name(label, names[label])) for label in labels] or [Subject()]

    def generate(self, inputs: Iterable[Inputs]) -> Iterator[Tensor]:
        """uint8 pictures on the CPU."""
        remaining = iter(inputs)
        while chunk := list(itertools.islice(remaining, self.batch)):
            with torch.no_grad():
                images = self.render(*self.stacked(chunk))
            yield from as_pixels(images)

    def stacked(self, inputs: Sequence[Inputs]) -> list[Tensor]:
        return [torch.stack(column).to(self.device) for column in zip(*inputs, strict=True)]


class Calling(nn.Module):
    """A function as a module. It holds the `generator` whose weights that function uses."""

    def __init__(self, generator: nn.Module, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.generator = generator
        self.function = function

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)


def as_pixels(images: Tensor) -> Tensor:
    """From floats in [-1, 1] to uint8 on the CPU."""
    pixels = ((images.detach().float().nan_to_num() + 1) * 127.5).round().clamp(0, 255)
    return pixels.to("cpu", torch.uint8)


def class_names_of(facts: Mapping[str, Any]) -> list[str]:
    """An imported model knows only how many classes it has."""
    return list(facts.get("classes") or map(str, range(facts.get("class_count", 0))))


def folder_name(number: int, name: str) -> str:
    """`3-dress`. The name comes from a file, so nothing in it may lead out of the folder."""
    return f"{number}-" + re.sub(r'[\x00-\x1f/\\:*?"<>|]', "_", name)[:60]
