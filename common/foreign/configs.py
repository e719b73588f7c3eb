"""Reading the flat JSON config of another project, key by key."""

import json
from collections.abc import Mapping
from typing import Any

from common.errors import Refusal

_OF_STYLEGAN2 = {"exp_name", "lrate"}


class FlatConfig:
    """Notes which keys were asked for. A switch that is absent is off."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values
        self.used: set[str] = set()
        self.notices: list[str] = []

    def __call__(self, key: str, default: Any = False) -> Any:
        self.used.add(key)
        value = self.values.get(key)
        if value is None:
            return default
        if isinstance(default, int | float) and not isinstance(value, int | float):
            kind = "true or false" if isinstance(default, bool) else "a number"
            raise Refusal(f"{key} is {json.dumps(value, default=str)}.", f"Make it {kind}.")
        return value

    def choice(self, key: str, options: dict[str, Any]) -> Any:
        """The first option is the default."""
        value = str(self(key, next(iter(options))))
        if value not in options:
            raise Refusal(
                f"{key} is '{value}', which anyrank lacks.", f"It has {', '.join(options)}."
            )
        return options[value]

    def require_trainer(self, has_instances: bool, plain: str, with_instances: str) -> None:
        """IC-GAN's repository trains each backbone with instances and without."""
        if self("instance_cond") != has_instances:
            name = with_instances if self("instance_cond") else plain
            raise Refusal(
                f"By its instance_cond, this config is for {name}.", f"Use trainers.{name}."
            )

    def notices_with(self, hints: Mapping[str, str]) -> list[str]:
        """Also for each key that nothing has asked for."""
        unused = sorted(map(str, self.values.keys() - self.used))
        endings = (f": {hints[key]}" if key in hints else "" for key in unused)
        pairs = zip(unused, endings, strict=True)
        return [*self.notices, *(f"Notice: {key} has no meaning here{end}." for key, end in pairs)]


def is_for_stylegan2(values: Mapping[str, Any]) -> bool:
    """IC-GAN's repository has two backbones, whose configs share the keys for instances."""
    return bool(_OF_STYLEGAN2 & values.keys()) or {"kimg", "gpus"} <= values.keys()
