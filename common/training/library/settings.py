"""The settings of a run whose script says its batch and its length only after it has joined."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any

from pydantic import NonNegativeInt

from common.engine.plan import Plan, Resolved
from common.errors import Refusal
from common.runs.checkpoints import Checkpoint
from common.settings.documents import read_document
from common.settings.layers import Layer
from common.settings.schema import FIXED
from common.training.script import ScriptPlan, ScriptSettings

_OF_THE_SCRIPT = ("batch", "micro_batch", "precision")
_REMEDY = (
    "Use the script's own flags, after `--`. To set the number of processes that it believes in, "
    "add --set nominal_processes=N."
)


class LibrarySettings(ScriptSettings):
    nominal_processes: Annotated[NonNegativeInt, FIXED] = 0
    """The number of processes that the script believes in; 0 takes the first attempt's."""


class LibraryPlan(ScriptPlan):
    schema = LibrarySettings

    def settled(self, keywords: Mapping[str, Any], checkpoint: Checkpoint | None) -> Resolved:
        """With what the script has said since. The folder stays the one that was taken."""
        given = Plan._overrides(self)
        for key in _OF_THE_SCRIPT:
            if given.get(key, keywords[key]) != keywords[key]:
                raise Refusal(
                    f"{key} is {given[key]}, but the script's is {keywords[key]}.", _REMEDY
                )
        self.keywords |= keywords
        self.overrides = self._overrides()
        resolved = self.resolve(checkpoint)
        if change := resolved.changes.get("batch"):
            raise Refusal(
                f"{self.folder.name} has a global batch of {change[0]}, and the script now asks "
                f"for {change[1]}, by which its library would count steps and epochs otherwise.",
                "Keep the product of the batch size and the accumulation, also on another number "
                "of processes; or choose another --run-dir.",
            )
        return resolved

    def earlier_nominal_processes(self) -> int:
        """That of an attempt which ended before its first save."""
        with suppress(Refusal, OSError):
            return int(read_document(self.folder.config).get("nominal_processes", 0))
        return 0

    def _overrides(self) -> Layer:
        if flags := [key for key in _OF_THE_SCRIPT if key in self.request.flags]:
            raise Refusal(f"--{flags[0].replace('_', '-')} is the script's to choose.", _REMEDY)
        overrides = super()._overrides()
        if not overrides.get("nominal_processes", 1):
            overrides["nominal_processes"] = self.keywords.get("nominal_processes", 0)
        return overrides
