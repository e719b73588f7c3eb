"""Which files of a downloaded dataset are its training split, by Hugging Face's rules."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Sequence

from common.data.shards.cards import Config, configs_in, matching
from common.errors import Refusal
from common.text import decode_text, some_of

METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")

_TRAINING = re.compile(r"(?<![a-z])train(ing)?(?![a-z])")
_HELD_OUT = re.compile(r"(?<![a-z])(val(id(ation)?)?|test(ing)?|eval(uation)?|dev)(?![a-z])")
_NUMBERED = r"-[0-9]{5}-of-[0-9]{5}[^/]*\.\w+"
_PUSHED = re.compile(rf"data/([\w.]+){_NUMBERED}")
_PACKED = re.compile(r"\.tar|\.tgz|(?<!metadata)\.parquet")
_HUB_NAME = re.compile(rf"(.*/)?(metadata\.(csv|jsonl|parquet)|[^/]+{_NUMBERED})")


class Download:
    """A folder. `names` are all files below it, and `read` gives the bytes of one."""

    def __init__(self, origin: str, names: Sequence[str], read: Callable[[str], bytes]) -> None:
        self.origin = origin.rstrip("/")
        self.names = names
        self.card = None
        if "README.md" in names:
            # Only its ASCII matters, and this code page takes any bytes.
            self.card = decode_text(read("README.md"), "latin_1")
        self.configs = configs_in(self.card or "", self.origin)
        is_asked_for = is_held_out(posixpath.basename(self.origin))
        self.is_repository = self.card is not None or (
            not is_asked_for and any(map(_HUB_NAME.fullmatch, names))
        )

    def training_files(self, data: Sequence[str], are_shards: bool) -> list[str]:
        """Of `data`, in its order."""
        if not self.is_repository:
            return [n for n in data if not is_held_out(n, are_shards)] or list(data)
        listed = self.listed_files()
        if listed is not None and (chosen := [name for name in data if name in listed]):
            return chosen
        folder = self._config().folder if self.configs else ""
        start = len(folder) + bool(folder)
        inner = [name[start:] for name in data if not folder or name.startswith(f"{folder}/")]
        splits = _by_name(inner, are_shards)
        if not splits:
            return []
        stems = {k: posixpath.join(folder, posixpath.commonprefix(v)) for k, v in splits.items()}
        own = splits[self._training_split({split: f"{stem}*" for split, stem in stems.items()})]
        return [posixpath.join(folder, name) for name in own]

    def listed_files(self) -> set[str] | None:
        """The training files, if the card has patterns for them."""
        if not self.configs or not (splits := self._config().splits):
            return None
        patterns = splits[self._training_split({k: "".join(v[:1]) for k, v in splits.items()})]
        found = set(matching(patterns, self.names)) if patterns else set()
        lacking = [p for p in patterns if not re.search(r"[*?[]", p) and p not in found]
        if lacking or not found:
            raise Refusal(
                f"{self.origin} lacks {some_of(lacking or patterns)}, which its README.md gives "
                "as the training split.",
                "Download that too, or name the folder or pattern of the files to read.",
            )
        return found

    def _config(self) -> Config:
        defaults = [config for config in self.configs if config.is_default]
        # People download only the config that they need.
        found = defaults or [c for c in self.configs if c.files_among(self.names)] or self.configs
        if len(found) > 1:
            first = found[0]
            patterns = first.splits.get("train") or next(iter(first.splits.values()), [])
            raise Refusal(
                f"{self.origin} has several configs and no single default: "
                f"{some_of([config.name for config in found], 20)}.",
                "Give one of them `default: true` in its README.md, or name that one's files, "
                f"as in '{self._address(''.join(patterns[:1]) or first.folder)}'.",
            )
        return found[0]

    def _training_split(self, places: dict[str, str]) -> str:
        """`places` has a pattern or folder for each split."""
        usable = [split for split in places if not is_held_out(split)]
        named = [split for split in usable if _TRAINING.search(split.lower())]
        if len(found := [split for split in named if split == "train"] or named or usable) != 1:
            raise Refusal(
                f"{self.origin} has no split called train, only {some_of(list(places), 20)}.",
                "Download the training split, or ask for another by its files, as in "
                f"'{self._address(places[(found or list(places))[0]])}'.",
            )
        return found[0]

    def _address(self, pattern: str) -> str:
        """Only shards can be named by a pattern, and pictures by their folder."""
        if not any(map(_PACKED.search, matching([pattern], self.names))):
            pattern = re.sub(r"/?[^/]*[*?[].*", "", pattern)
        return f"{self.origin}/{pattern}".rstrip("/")


def is_held_out(name: str, is_shard: bool = False) -> bool:
    return split_of(name, is_shard) == "held out"


def split_of(name: str, is_shard: bool = False) -> str:
    """train, held out, or empty. Below a split, a picture's folder may be a class: test_tube."""
    # In a partitioned table, label=train is a class too.
    parts = [p for p in name.lower().split("/") if not re.match(r"(?!split=)(label|class)\w*=", p)]
    for part in [*filter(_is_only_a_split, parts), *(parts[::-1] if is_shard else parts)]:
        if _TRAINING.search(part):
            return "train"
        if _HELD_OUT.search(part):
            return "held out"
    return ""


def _is_only_a_split(part: str) -> bool:
    return bool(_TRAINING.fullmatch(part) or _HELD_OUT.fullmatch(part))


def _by_name(names: Sequence[str], are_shards: bool) -> dict[str, list[str]]:
    """The files of each split. Those that name none are `the rest`."""
    splits = defaultdict[str, list[str]](list)
    for found in filter(None, map(_PUSHED.fullmatch, names)):
        splits[found[1]].append(found[0])
    if splits:
        return splits
    for name in names:
        split = split_of(name, are_shards)
        word = _HELD_OUT.search(name.lower()) if split == "held out" else None
        splits[word[0] if word else split or "the rest"].append(name)
    # Among buses and cars, train is a class. But none is called just test, and
    # train_images beside test_images are splits.
    is_sure = are_shards or 4 * len(splits.get("the rest", ())) < len(names)
    folders = {folder for name in names for folder in name.lower().split("/")[:-1]}
    forms = {"*"} | {_TRAINING.sub("*", folder) for folder in folders if _TRAINING.search(folder)}
    if is_sure or any(_HELD_OUT.sub("*", f) in forms for f in folders if _HELD_OUT.search(f)):
        return splits
    return {"train": list(names)} if names else {}
