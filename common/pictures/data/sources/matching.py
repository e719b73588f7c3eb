"""Giving each picture the class that a label file names it with."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from common.errors import Refusal
from common.pictures.data.sources.labels import WITHOUT_CLASSES, Labels, path_parts, shared_depth
from common.text import some_of

_AMBIGUOUS = -1


class Matcher:
    """Finds pictures by what people write: any tail of the path, or the name without its ending."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self._depth = shared_depth(names)
        self._exact: dict[str, int] = {}
        self._loose: dict[str, int] = {}
        for index, name in enumerate(names):
            for tail in _tails(name):
                _claim(self._exact, tail, index)

    def find(self, text: str) -> int | None:
        tails = list(_tails(text.strip()))
        if tails and tails[0] in self._exact:
            return self._exact[tails[0]]
        if not self._loose:
            for index, name in enumerate(self.names):
                for tail in _tails(name):
                    _claim(self._loose, _loosely(tail), index)
                    _claim(self._loose, _loosely(tail.rpartition(".")[0] or tail), index)
        for tail in tails:
            found = self._exact.get(tail, self._loose.get(_loosely(tail)))
            # `C:/pets/cat/1.png` may be `cat/1.png`, but `dog/1.png` never is.
            if found is not None and (tail == tails[0] or self._is_whole(tail, found)):
                return found
        return None

    def _is_whole(self, tail: str, index: int) -> bool:
        own_parts = len(path_parts(self.names[index])) - self._depth
        return index == _AMBIGUOUS or tail.count("/") + 1 >= own_parts


def match_rows(
    pairs: Iterable[tuple[str, str]], matcher: Matcher, origin: str, warnings: list[str]
) -> dict[int, str]:
    """The class of each picture that is listed; empty where its rows give none."""
    classes, strangers = dict[int, str](), []
    for file, label in pairs:
        index = matcher.find(file)
        if index is None:
            strangers.append(file)
        elif index == _AMBIGUOUS:
            raise Refusal(
                f"'{file}' in {origin} could be several pictures.",
                "Write its folder and its ending too.",
            )
        elif label and classes.get(index, "") not in ("", label):
            raise Refusal(
                f"{origin} gives {file} two classes, '{classes[index]}' and '{label}'.",
                "Keep one of the rows.",
            )
        else:
            classes[index] = label or classes.get(index, "")
    if strangers:
        warnings.append(f"{origin} names pictures that are not there: {some_of(strangers)}.")
    return classes


def labels_for(names: Sequence[str], classes: list[str], origin: str) -> Labels:
    if bare := [name for name, label in zip(names, classes, strict=True) if not label]:
        raise Refusal(
            f"{origin} gives no class for {len(bare):,} picture(s): {some_of(bare)}.",
            "Add them. To train on only the pictures that it lists, name it with data.labels; "
            + WITHOUT_CLASSES,
        )
    labels = Labels.named(classes)
    plain = {name: name.casefold().rstrip(".") for name in labels.names if name[1:]}
    spellings = Counter(plain.values())
    if alike := [name for name, spelling in plain.items() if spellings[spelling] > 1]:
        raise Refusal(
            f"{origin} has classes that differ only in capitals or a full stop: {some_of(alike)}.",
            "Spell each class in one way, or give them distinct names.",
        )
    return labels


def _tails(name: str) -> Iterator[str]:
    parts = path_parts(name)
    return ("/".join(parts[start:]) for start in range(len(parts)))


def _loosely(name: str) -> str:
    """Spreadsheets drop the zeros in front of a name that is a number."""
    return name.lstrip("0") or "0" if name.isdecimal() else name.casefold()


def _claim(table: dict[str, int], key: str, index: int) -> None:
    if table.setdefault(key, index) != index:
        table[key] = _AMBIGUOUS
