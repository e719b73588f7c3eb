"""A trainer's flags as words, for launchers that pass them on. What follows `--` is a script's."""


def with_flags(words: list[str], *flags: str) -> list[str]:
    end = _end_of(words)
    return [*words[:end], *flags, *words[end:]]


def split_flags(words: list[str]) -> tuple[list[str], list[str]]:
    """anyrank's, and the script's own."""
    end = _end_of(words)
    return words[:end], words[end + 1 :]


def values_of(words: list[str], flag: str) -> list[str]:
    return _take(words, flag)[0]


def without(words: list[str], flag: str) -> list[str]:
    """`flag` takes a value."""
    return _take(words, flag)[1]


def _take(words: list[str], flag: str) -> tuple[list[str], list[str]]:
    end = _end_of(words)
    values, rest, ours = [], [], iter(words[:end])
    for word in ours:
        if word == flag:
            values.append(next(ours, ""))
        elif word.startswith(f"{flag}="):
            values.append(word.partition("=")[2])
        else:
            rest.append(word)
    return values, [*rest, *words[end:]]


def _end_of(words: list[str]) -> int:
    return words.index("--") if "--" in words else len(words)
