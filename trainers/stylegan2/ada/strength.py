"""The strength p of whatever hinders the discriminator, and the controller that moves it."""

import logging

import torch
from torch import Tensor, nn

from anyrank import RunSettings, report, samples_in
from trainers.stylegan2.settings import StrengthSettings

_UPDATES_BEFORE_WARNING = 50
_UPDATES_BETWEEN_WARNINGS = 5000

log = logging.getLogger("anyrank")


class Strength(nn.Module):
    """Its state is on the host, whatever the `device`, so that p never waits for a GPU."""

    follows_from_data = True

    def __init__(self, settings: StrengthSettings, device: torch.device | None = None) -> None:
        super().__init__()
        self.settings = settings
        start = 0 if settings.control == "linear" else settings.p
        self.p = nn.Buffer(torch.tensor(start, dtype=torch.float64))
        self.updates_at_limit = nn.Buffer(torch.tensor(0))
        # The sum and the number of the real logits' signs since the last update.
        self.signs = nn.Buffer(torch.zeros(2))

    def __float__(self) -> float:
        settings = self.settings
        return settings.p if settings.control == "fixed" else min(float(self.p), settings.limit)

    def watch(self, real_logits: Tensor) -> None:
        report(self.count, real_logits.flatten().sign(), on_host=True)

    def count(self, signs: Tensor) -> None:
        self.signs[0] += signs.sum()
        self.signs[1] += len(signs)

    def adapt(self, run: RunSettings, samples_seen: int, epoch: int) -> None:
        """At the end of every `interval` steps. `samples_seen` are those before this step."""
        kimg = self.settings.kimg or (100 if run.init_from else 500)
        ramp, whole = (samples_in(s, run.batch, epoch) for s in (self.settings.ramp, run.steps))
        stride = self.settings.interval * run.batch / (1000 * kimg)
        self.update(stride, (samples_seen + run.batch) / (ramp or whole))

    def update(self, stride: float, share_of_ramp: float) -> None:
        """An adaptive p moves by `stride`; a linear one goes to that share of its target."""
        settings, p = self.settings, float(self)
        total, count = self.signs.tolist()
        self.signs.zero_()
        if settings.control == "linear":
            p = settings.target * min(share_of_ramp, 1)
        elif settings.control == "adaptive" and count:
            excess = total / count - settings.target
            p += stride * ((excess > 0) - (excess < 0))
            self._mind_limit(p >= settings.limit > 0)
        self.p.fill_(min(max(p, 0), settings.limit))

    def _mind_limit(self, reached: bool) -> None:
        updates = int(self.updates_at_limit.add_(1).mul_(reached))
        if updates % _UPDATES_BETWEEN_WARNINGS == _UPDATES_BEFORE_WARNING:
            log.warning(
                "The strength p has been at its limit of %g for %d steps, and the discriminator "
                "still overfits. Augmentations may leak into the samples. Look at the previews; "
                "more data, data.mirror, a higher r1.gamma or --init-from all help.",
                self.settings.limit,
                updates * self.settings.interval,
            )
