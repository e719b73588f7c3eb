import pytest

from tests.support.faulty import write_trainer
from tests.support.processes import ANYRANK

pytestmark = pytest.mark.ranks


def test_a_sound_trainer_is_verified(own_folder, processes):
    write_trainer(own_folder)
    output = processes.start(*ANYRANK, "verify", "mine").finish(0)
    assert output.count("identical") == 3
    assert not list(own_folder.glob("anyrank-verify-*"))


@pytest.mark.parametrize(
    ("fault", "messages"),
    [
        ("counts", ["A micro-batch changes seen.", "Move that line"]),
        ("schedules", ["DIFFERENT at step 4", "model.1.bias differs by up to", "is not saved"]),
    ],
)
def test_a_fault_gets_its_step_tensor_and_cause(fault, messages, own_folder, processes):
    write_trainer(own_folder, fault)
    output = processes.start(*ANYRANK, "verify", "mine").finish(1)
    for message in messages:
        assert message in output
