"""What is timed."""

from typing import NamedTuple


class Case(NamedTuple):
    trainer: str
    preset: str = "bench"
    changes: tuple[str, ...] = ()


BENCH = {
    "biggan": Case("biggan"),
    "stylegan2": Case("stylegan2"),
    "insgen": Case("insgen"),
    "insgen, shared query": Case("insgen", changes=("contrast.shared_query=true",)),
    "diffusion_insgen": Case("diffusion_insgen"),
    "stylenerf": Case("stylenerf"),
    "audio2motion": Case("audio2motion"),
}

# One card's share of each published batch. The data is bundled, and enlarged to fit.
_STYLE = ("batch=8", "micro_batch=8", "data.channels=3", "strength={control: fixed, p: 0.5}")
PUBLISHED = {
    "biggan": Case("biggan", "imagenet-128", ("batch=64", "micro_batch=64", "data.channels=3")),
    "stylegan2": Case("stylegan2", "paper256", _STYLE),
    "insgen": Case("insgen", "paper256", _STYLE),
    "diffusion_insgen": Case("diffusion_insgen", "paper256", _STYLE),
    "stylenerf": Case(
        "stylenerf", "ffhq-256", ("batch=4", "micro_batch=4", "growth={start: 0, end: 0}")
    ),
    "audio2motion": Case("audio2motion", "body", ("features={kind: mel, bands: 512}",)),
}
