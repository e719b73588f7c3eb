"""Files in the format that torch wrote before 1.6."""

import os
import random

import pytest
import torch

from common.errors import Refusal
from common.foreign.weights import load_plain


@pytest.fixture
def saved(tmp_path):
    def saved(contents):
        torch.save(contents, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
        return tmp_path / "old.pth"

    return saved


def test_every_kind_of_tensor_returns(saved):
    whole = torch.arange(12.0).view(3, 4)
    contents = {str(t): whole.to(t) for t in (torch.half, torch.bfloat16, torch.uint8, torch.bool)}
    contents |= {"view": whole.T[1:], "parameter": torch.nn.Parameter(whole), "none": whole[:0] * 1}
    contents |= torch.nn.BatchNorm1d(2).state_dict()
    torch.testing.assert_close(load_plain(saved(contents)), contents, rtol=0, atol=0)


def test_code_is_refused_and_not_run(saved, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(Refusal, match="more than plain tensors"):
        load_plain(saved(MakesAFolder()))
    assert not (tmp_path / "made").exists()


def test_a_file_that_is_cut_short_is_refused(saved):
    whole = (path := saved(torch.nn.Linear(3, 3).state_dict())).read_bytes()
    for length in (len(whole) - 1, *random.Random(0).sample(range(len(whole)), 60)):
        path.write_bytes(whole[:length])
        with pytest.raises(Refusal):
            load_plain(path)
