"""Telling pictures from everything else that lies in a folder."""

import os
import re
from collections.abc import Callable

from common.files import is_litter
from common.pictures.data.sources.labels import path_parts

_PICTURE = re.compile(
    r"\.(a?png|jpe?g|jpe|jfif|mpo|webp|tiff?|bmp|gif|avif|hei[cf]|hif|jp2|j2k|jxl|psd|p[bgnp]m"
    r"|qoi|pcx|tga)"
)
# Most of these are TIFF files, of which Pillow would take the thumbnail for the picture.
_CAMERA_RAW = re.compile(r"\.(dng|cr[23w]|nef|nrw|arw|sr[2fw]|orf|rw2|raf|pef|3fr|iiq)")
# Not worth opening: large sets have one of these beside each picture.
_NO_PICTURE = re.compile(
    r"\.(txt|json|xml|xmp|[ct]sv|ya?ml|md|np[yz]|aae|thm|lrv|bak|tmp|part)|.*~"
)
_SIGNATURE = re.compile(
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|BM....\0\0\0\0"
    rb"|....ftyp(hei|avif|mif1)",
    re.DOTALL,
)


def is_camera_raw(name: str) -> bool:
    return bool(_CAMERA_RAW.fullmatch(_suffix(name)))


def is_picture(name: str, first_bytes: Callable[[], bytes]) -> bool:
    """By its ending; where that says nothing, by how it begins."""
    if any(map(is_litter, path_parts(name))) or _NO_PICTURE.fullmatch(_suffix(name)):
        return False
    if _PICTURE.fullmatch(_suffix(name)) or is_camera_raw(name):
        return True
    return bool(_SIGNATURE.match(first_bytes()))


def _suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()
