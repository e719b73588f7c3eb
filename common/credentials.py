"""Addresses without their passwords, tokens and signatures, for all that is written or shown."""

import re
from typing import Any, TypeVar, cast

T = TypeVar("T")

# As a Path, an address has lost one of its slashes. A login may hold an @, and a password a slash.
_USER = re.compile(
    r"""(?P<scheme>\b[a-z][a-z0-9+]{1,20}:/{1,2})
    (?P<user>[^\s/:?]*:(?!\d+(?:[/?\s]|$))[^\s@]*(?:@[^\s/@?]*)*@ | [^\s/:@?]+@)""",
    re.IGNORECASE | re.VERBOSE,
)
# Neither a path nor a field need be percent-encoded, so they may hold spaces and quotes.
_QUERY = re.compile(r"""\?((?:[^\s<>]| (?=[^\s&]*&[\w-]+=))*[^\s<>"')\].,:;])""")
_SECRET = re.compile(
    "token|sig|key|secret|pass|pwd|auth|cred|session|jwt|hmac|ticket|^code$", re.IGNORECASE
)
# The rest of a signed query says when and by whom it was signed.
_CHOOSES_THE_FILE = re.compile(
    "version(id)?|generation|rev(ision)?|file(name)?|path|split", re.IGNORECASE
)


def without_credentials(value: T) -> T:
    """Text, or JSON values, with every address in them cleaned."""
    clean: Any = value
    if isinstance(value, str) and ":/" in value:
        clean = _QUERY.sub(_clean_query, _USER.sub(_clean_user, value))
    elif isinstance(value, dict):
        clean = {key: without_credentials(inner) for key, inner in value.items()}
    elif isinstance(value, list | tuple):
        clean = (list if isinstance(value, list) else tuple)(map(without_credentials, value))
    return cast(T, clean)


def _clean_user(found: re.Match[str]) -> str:
    # Over HTTP a name alone is a token. Elsewhere it is a login or a container.
    is_secret = ":" in found["user"] or found["scheme"].lower().startswith("http")
    return found["scheme"] if is_secret else found[0]


def _clean_query(found: re.Match[str]) -> str:
    fields = {field: field.partition("=")[0] for field in found[1].split("&")}
    if not any(map(_SECRET.search, fields.values())):
        return found[0]
    kept = "&".join(field for field, name in fields.items() if _CHOOSES_THE_FILE.fullmatch(name))
    return kept and f"?{kept}"
