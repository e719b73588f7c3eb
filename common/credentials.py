"""Addresses without their passwords, tokens and signatures, for all that is written or shown."""

import re
from typing import Any, TypeVar, cast

T = TypeVar("T")

# As a Path, an address has lost one of its slashes. A password may hold a slash or an @.
_ADDRESS = re.compile(
    r"""(?P<scheme>\b[a-z][a-z0-9+]{1,20}:/{1,2})
    (?P<user>[^\s/:@?]*:(?!\d+(?:[/?\s]|$))[^\s@]*(?:@[^\s/@?]*)*@ | [^\s/:@?]+@)?
    (?P<place>(?:(?!://)[^\s?"])*?)
    (?:\?(?P<query>[^\s"'<>]*?)(?=[.,:;)]?(?:[\s"'<>]|$)) | (?=[\s"]|$|\b[a-z][a-z0-9+]{1,20}://))""",
    re.IGNORECASE | re.VERBOSE,
)
_SECRET = re.compile(
    "token|sig|key|secret|pass|pwd|auth|cred|session|jwt|hmac|ticket|^code$", re.IGNORECASE
)
# The rest of a signed query says when and by whom it was signed.
_CHOOSES_THE_FILE = re.compile("version(id)?|generation|rev(ision)?", re.IGNORECASE)


def without_credentials(value: T) -> T:
    """Text, or JSON values, with every address in them cleaned."""
    clean: Any = value
    if isinstance(value, str) and ":/" in value:
        clean = _ADDRESS.sub(_cleaned, value)
    elif isinstance(value, dict):
        clean = {key: without_credentials(inner) for key, inner in value.items()}
    elif isinstance(value, list | tuple):
        clean = (list if isinstance(value, list) else tuple)(map(without_credentials, value))
    return cast(T, clean)


def _cleaned(address: re.Match[str]) -> str:
    scheme, user, query = address["scheme"], address["user"] or "", address["query"]
    # Over HTTP a name alone is a token. Elsewhere it is a login or a container.
    if ":" in user or scheme.lower().startswith("http"):
        user = ""
    fields = {field: field.partition("=")[0] for field in (query or "").split("&")}
    if any(map(_SECRET.search, fields.values())):
        query = (
            "&".join(f for f, name in fields.items() if _CHOOSES_THE_FILE.fullmatch(name)) or None
        )
    return f"{scheme}{user}{address['place']}" + ("" if query is None else f"?{query}")
