"""Cards, CPUs and interfaces that would fail, or crawl, only later."""

import os

import pytest
import torch

from common.distributed import bootstrap, network
from common.distributed.cpus import Cpus, shortage
from common.distributed.world import Member
from tests.support.commands import anyrank

NO_KERNEL = "CUDA error: no kernel image is available for execution on the device"
OLD = "The NVIDIA driver on your system is too old (found version {}). Please update"


@pytest.mark.parametrize(
    ("said", "capability", "advice"),
    [
        (NO_KERNEL, (7, 0), "whl/cu126"),
        (NO_KERNEL, (12, 0), "whl/cu130"),
        (OLD.format(12040), (8, 0), "whl/cu126"),
        (OLD.format(11040), (8, 0), "updated to 525"),
        ("CUDA error: all CUDA-capable devices are busy", (8, 0), "nvidia-smi"),
    ],
)
def test_a_card_that_cannot_run_a_kernel_is_refused(said, capability, advice, train, run_dir):
    def fail(*_, **__):
        raise RuntimeError(said)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "device_count", lambda: 1)
        patch.setattr(torch.cuda, "set_device", lambda _: None)
        patch.setattr(torch, "ones", fail)
        patch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        assert advice in train(status=2)
        assert advice in anyrank("doctor", status=1).output
    assert not run_dir.exists()


def test_a_nodes_ranks_count_their_cpus_together():
    def ranks(*bindings, granted=None):
        return [("n1", Cpus(bound_to=cpus, granted=granted)) for cpus in bindings]

    assert shortage(ranks((0,), (1,))) is None
    assert shortage([*ranks((0,)), ("n2", Cpus(bound_to=(0,)))]) is None
    assert "2 ranks and their loaders share 1 CPU(s) on n1" in shortage(ranks((0,), (0,)))
    assert "share 1 CPU" in shortage(ranks((0, 1), (0, 1), granted=1))


@pytest.mark.parametrize("resolves", [False, True])
def test_gloo_is_told_its_interface_if_the_hosts_name_leads_nowhere(resolves, monkeypatch):
    def look_up(*_):
        if not resolves:
            raise OSError("Name or service not known")
        return [(2, 1, 6, "", ("127.0.1.1", 0))]

    monkeypatch.setattr(network.socket, "getaddrinfo", look_up)
    monkeypatch.setattr(network, "interface_towards", lambda _: "ib0")
    monkeypatch.setattr(os, "environ", {})
    bootstrap._choose_interface([Member()])
    assert os.environ == {"GLOO_SOCKET_IFNAME": "ib0"}
