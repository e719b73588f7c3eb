"""A program's command line and its code, which anyrank compares but cannot understand."""

import hashlib
import site
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

from common.credentials import without_credentials


def own_arguments() -> list[str]:
    """Without what torch.distributed.launch adds for each rank."""
    return [
        word for word in sys.argv[1:] if not word.startswith(("--local-rank=", "--local_rank="))
    ]


def digest_of_arguments(words: list[str] | None = None) -> str | None:
    """Not the words, which may hold a password. A notebook's are those of its kernel."""
    if "ipykernel" in sys.argv[0]:
        return None
    words = own_arguments() if words is None else words
    return hashlib.sha256(ascii(without_credentials(words)).encode()).hexdigest()[:16]


def digests_of_code() -> dict[str, str]:
    """Of the user's source files that are in use, by their modules, and of what is installed."""
    libraries = [Path(folder) for folder in (*site.getsitepackages(), site.getusersitepackages())]
    theirs = (*map(str, libraries), sysconfig.get_path("stdlib"))
    texts: dict[str, object] = {
        "the installed libraries": sorted(p.name for f in libraries for p in f.glob("*.dist-info"))
    }
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        is_ours = name.partition(".")[0] in ("anyrank", "common", "launch", "__mp_main__")
        if (
            isinstance(file, str)
            and file.endswith(".py")
            and not (is_ours or file.startswith(theirs))
        ):
            with suppress(OSError):
                texts["the script" if name == "__main__" else name] = Path(file).read_bytes()
    # A notebook has no file, but keeps the cells that it has run.
    if cells := getattr(sys.modules.get("__main__"), "_ih", None):
        texts["the notebook"] = sorted(set(cells))
    return {
        name: hashlib.sha256(repr(text).encode()).hexdigest()[:8] for name, text in texts.items()
    }
