"""The command line of a user's script, which anyrank compares but cannot understand."""

import hashlib
import sys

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
