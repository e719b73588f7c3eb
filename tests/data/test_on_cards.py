"""Data on its way to a card, or on one already."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

import anyrank
from tests.support.scripts import start, tracked

pytestmark = [
    pytest.mark.cards,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a card"),
]


def batches_of(run_dir, make, workers):
    with start(run_dir, 2, data={"workers": workers}) as run:
        model, _ = tracked(run, torch.nn.Linear(4, 4).to(run.device))
        seen = []
        for step in run.steps(make(run.device)):
            for x in step.micro_batches():
                assert x.is_cuda
                step.backward(model(x).mean())
                seen.append(x.tolist())
    return seen


def test_an_expanded_tensor_is_pinned(run_dir):
    def expanding(items):
        return torch.tensor(items, dtype=torch.float32)[:, None].expand(-1, 4)

    seen = batches_of(run_dir, lambda _: DataLoader(range(16), 2, collate_fn=expanding), 1)
    assert seen == [[[n] * 4, [n + 1] * 4] for n in range(0, 16, 2)]


class Noisy(Dataset):
    def __init__(self, device):
        self.rows = torch.zeros(16, 4, device=device)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + torch.randn_like(self.rows[index])


def test_a_dataset_on_a_card_is_read_with_any_number_of_workers(tmp_path):
    here, forked = (batches_of(tmp_path / str(n), Noisy, n) for n in (0, 2))
    assert here == forked
    assert len({str(batch) for batch in here}) == 8


def test_noise_that_is_drawn_on_a_card_follows_the_position():
    def read():
        torch.cuda.seed()
        return data.read(np.arange(2), np.random.default_rng(0)).tolist()

    data = anyrank.TorchData(Noisy("cuda"))
    assert read() == read()


class Drawing(Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return torch.randn(4)


def test_a_default_device_changes_no_sample(tmp_path):
    usual = batches_of(tmp_path / "usual", lambda _: Drawing(), 0)
    torch.set_default_device("cuda")
    try:
        for workers in (0, 2):
            assert batches_of(tmp_path / str(workers), lambda _: Drawing(), workers) == usual
    finally:
        torch.set_default_device(None)
