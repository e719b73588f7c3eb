import pytest

from tests.chaos import FAULTS, chaos

pytestmark = pytest.mark.ranks


def test_one_fault_of_each_kind_leaves_no_trace(tmp_path):
    tally = chaos(tmp_path, len(FAULTS), seed=0)
    assert sorted(fault for fault, _ in tally) == sorted(FAULTS)
