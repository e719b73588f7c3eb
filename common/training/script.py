"""The settings and the folder that a user's script gets."""

import os
import sys
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from pydantic import BaseModel, model_validator
from typing_extensions import Self

from common.engine.plan import Plan, folder_for
from common.engine.program import Definition
from common.runs.folder import numbered
from common.settings import layers
from common.settings.flags import Request
from common.settings.layers import Layer
from common.settings.presets import Presets
from common.settings.run import OF_THE_SAME_RUN, RunSettings, ScoreSettings
from common.training.arguments import own_arguments


class ScriptScores(ScoreSettings):
    @model_validator(mode="after")
    def _check_scores(self) -> Self:
        if self.every:
            raise ValueError("a script scores itself: call run.evaluate() under `if step.every(N)`")
        return self


class ScriptSettings(RunSettings):
    scores: ScriptScores = ScriptScores()


class ScriptPlan(Plan):
    """The launcher's flags lie over the script's keywords."""

    schema: ClassVar[type[ScriptSettings]] = ScriptSettings
    # How many runs of this process have finished in each folder that the script did not choose.
    _finished: ClassVar[Counter[tuple[object, str]]] = Counter()

    def __init__(
        self, keywords: Mapping[str, Any], request: Request, run_dir: Path | None = None
    ) -> None:
        self._own_run_dir = None if request.run_dir else run_dir
        program = Path(sys.argv[0] if sys.argv else "")
        self.stem = program.parent.name if program.stem == "__main__" else program.stem.strip("-")
        self.stem = self.stem or "script"
        plain = {key: _plain(value) for key, value in keywords.items()}
        self.keywords = layers.flatten(self.schema, plain, "anyrank.Run()")
        # With its ending, it is the name of no bundled trainer.
        name, no_presets = f"{self.stem}.py", Presets(Path(__file__, "presets"), self.schema)
        super().__init__(Definition(name, self.schema, no_presets), request)

    def note_finished(self) -> None:
        """The script's next run, such as that of another fold, then gets a folder of its own."""
        if not self._own_run_dir:
            self._finished[self._place] += 1

    def _run_dir(self) -> Path:
        if self._own_run_dir:
            return self._own_run_dir
        first = super()._run_dir()
        self._place = _cell(), os.path.abspath(first)
        return numbered(first, self._finished[self._place] + 1)

    def _overrides(self) -> Layer:
        return layers.with_absolute_paths(self.schema, self.keywords) | super()._overrides()

    def _require_same_program(self, name: str) -> None:
        """A script may be renamed. What it tracks must still fit."""
        if not name.endswith(".py"):
            super()._require_same_program(name)
        elif name != self.definition.name:
            self.notices = [f"Changed     the script: {name} -> {self.definition.name}"]

    def _default_run_dir(self) -> Path:
        keywords = {k: v for k, v in self.keywords.items() if not k.startswith(OF_THE_SAME_RUN)}
        return folder_for(
            [self.stem], {"keywords": keywords, "arguments": own_arguments(), **self._identity()}
        )


def _cell() -> object:
    """In a notebook, running a cell again means the same runs again."""
    ipython = sys.modules.get("IPython")
    return getattr(ipython and ipython.get_ipython(), "execution_count", None)


def _plain(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return value.model_dump(exclude_unset=True)
    if isinstance(value, Mapping):
        return {key: _plain(inner) for key, inner in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else value
