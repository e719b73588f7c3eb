import pytest

from tests.chaos import FAULTS, one_run

pytestmark = [pytest.mark.ranks, pytest.mark.cluster]


@pytest.mark.parametrize(
    ("subject", "faults"),
    [
        ("own_loop", list(FAULTS)),
        ("biggan", ["kill_several", "kill_in_best_save"]),
        ("diffusion_insgen", ["kill_in_evaluation", "kill_in_takeover"]),
    ],
)
def test_faults_leave_no_trace_and_cost_survivors_no_step(subject, faults, tmp_path):
    struck = {fault for fault, _ in one_run(tmp_path, subject, faults, seed=0)}
    assert struck >= set(faults) - {"cut_node", "fill_disk"}
