import pytest

from tests.support.conformance import Conformance
from tests.support.processes import TOY, Processes
from trainers import TRAINERS

pytestmark = pytest.mark.ranks

SUBJECTS = {name: (f"trainers.{name}", "--preset", "smoke") for name in TRAINERS}
# With three micro-batches, the toy also leaves one of four ranks idle.
SUBJECTS["toy"] = (TOY, "--batch", "6")
# Every other line in TRAINERS gets the resized run alone.
IN_FULL = ("toy", "biggan")


# A subject's tests share their reference run, and so stay in one worker.
@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in IN_FULL],
)
def subject(request, tmp_path_factory):
    with Processes(tmp_path_factory.mktemp(request.param)) as processes:
        yield Conformance(processes, *SUBJECTS[request.param])


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_deterministic_runs_are_bit_identical(subject, ranks):
    subject.same_on(ranks)


def test_a_run_moves_between_process_counts(subject):
    subject.same_across_resizing()


def test_ordinary_sums_agree_to_rounding(subject):
    subject.plain_gradients_agree()


def test_ordinary_resume_is_bit_identical(subject):
    subject.plain_resume_is_exact()


@pytest.mark.parametrize("name", [name for name in SUBJECTS if name not in IN_FULL])
@pytest.mark.long
def test_every_other_trainer_moves_between_process_counts(name, processes):
    Conformance(processes, *SUBJECTS[name]).same_across_resizing(afresh=False)


def test_the_suite_catches_seeding_by_rank(processes):
    with pytest.raises(AssertionError, match="on-2 differs from on-1"):
        Conformance(processes, TOY, "--set", "fault=seeds-by-rank").same_on(2)


def test_the_suite_catches_a_forward_pass_that_changes_a_buffer(processes):
    with pytest.raises(AssertionError, match=r"change memory\.codes in different ways"):
        Conformance(processes, TOY, "--set", "fault=changes-a-buffer").same_on(2)
    assert not list(processes.folder.glob("on-2/checkpoints/step-*"))
