"""Short fingerprints of tensors, for telling whether they are the same."""

import hashlib

import torch
from torch import Tensor

from common.distributed.activity import waiting_for_peers
from common.distributed.slices import local

_COLUMNS = 251


def summary_of(tensor: Tensor) -> Tensor:
    """Sums the bits by columns on the tensor's own device, which is far faster than hashing.

    Of a sharded tensor it sees this rank's rows.
    """
    return column_sums(local(tensor).detach().contiguous().view(-1).view(torch.uint8))


def column_sums(raw: Tensor) -> Tensor:
    if raw.storage_offset() % 8:
        raw = raw.clone()
    whole_rows = len(raw) - len(raw) % (8 * _COLUMNS)
    columns = raw[:whole_rows].view(torch.int64).view(-1, _COLUMNS).sum(0)
    return torch.cat([columns.view(torch.uint8), raw[whole_rows:]])


def digest_of(tensor: Tensor) -> str:
    """Checkpoints keep these for frozen weights, so the result must never change."""
    return digest_of_summary(summary_of(tensor))


class LateDigest:
    """Spares a wait for the card. Its repr is the digest, once the card has been waited for."""

    def __init__(self, tensor: Tensor) -> None:
        self._summary = summary_of(tensor).to("cpu", non_blocking=True)

    def __repr__(self) -> str:
        return repr(digest_of_summary(self._summary))


def summary_of_slice(rows: Tensor, start: int, whole: int) -> tuple[Tensor, Tensor]:
    """The columns and the tail that these bytes, from `start` on, add to the summary of a `whole`.

    The tail has one place more, so that it is never empty.
    """
    raw, width = rows.detach().contiguous().view(-1).view(torch.uint8), 8 * _COLUMNS
    end_of_columns = whole - whole % width
    body, rest = raw.tensor_split([max(0, end_of_columns - start)])
    before = start % width
    padded = torch.nn.functional.pad(body, (before, width - (before + len(body)) % width))
    tail = raw.new_zeros(whole % width + 1)
    tail[max(0, start - end_of_columns) :][: len(rest)] = rest
    return padded.view(torch.int64).view(-1, _COLUMNS).sum(0), tail


def digest_of_summary(summary: Tensor) -> str:
    with waiting_for_peers():
        summary = summary.cpu()
    return hashlib.blake2b(summary.numpy().tobytes(), digest_size=8).hexdigest()
