import pytest

from tests.support.commands import anyrank
from tests.support.faulty import write_trainer

pytestmark = pytest.mark.ranks


def test_a_sound_trainer_is_verified(own_folder):
    write_trainer(own_folder)
    output = anyrank("verify", "mine").output
    assert output.count("identical") == 3
    assert not list(own_folder.glob("anyrank-verify-*"))


@pytest.mark.parametrize(
    ("fault", "messages"),
    [
        ("counts", ["DIFFERENT at step 1", "differs from rank 0 in seen.value", "anyrank.report("]),
        ("schedules", ["DIFFERENT at step 4", "model.1.bias differs by up to", "cause: self.n"]),
        ("tallies", ["self.n changes in a step"]),
    ],
)
def test_a_fault_gets_its_step_tensor_and_cause(fault, messages, own_folder):
    write_trainer(own_folder, fault)
    output = anyrank("verify", "mine", status=1).output
    for message in messages:
        assert message in output
