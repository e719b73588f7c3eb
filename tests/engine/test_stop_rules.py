"""Best checkpoints, patience and divergence, on a toy whose scores are given."""

import pytest

from common.runs.scores import Evaluation, Goal, ScoreHistory
from tests.support import toy
from tests.support.runs import (
    assert_each_step_logged_once,
    assert_identical,
    lines_of,
    losses_of,
    saved_steps,
    status_of,
)

SCORED = ["--set=errors=9,5,6,4,4,7,9,3", "--set=scores.every=1"]


def test_the_best_checkpoint_outlives_pruning(train, run_dir):
    train(*SCORED, "--steps=7", "--set=keep_checkpoints=1")
    assert saved_steps(run_dir) == [4, 7]
    assert "resuming from step 4" in train("--checkpoint=best", "--steps=5")
    assert [line["error"] for line in lines_of(run_dir)] == [9, 5, 6, 4, 4]
    assert len(lines_of(run_dir, "scores.jsonl")) == 5
    assert len(lines_of(run_dir / "checkpoints/set-aside-1", "scores.jsonl")) == 7


def test_the_last_line_offers_the_best_checkpoint_if_the_trainer_can_sample(train, run_dir):
    class Sampling(toy.Toy):
        @classmethod
        def sample(cls, settings, model, request):
            pytest.fail("nothing asks for samples")

    assert f"`anyrank report {run_dir}`" in train(*SCORED, "--steps=2")
    advice = f"`anyrank sample {run_dir} --checkpoint best --trainer "
    assert advice in train("--steps=3", trainer=Sampling)


def test_patience_counts_evaluations_across_a_restart_and_can_be_raised(train, run_dir):
    train(*SCORED, "--set=scores.patience=2", "--steps=5")
    assert "not improved in 2 evaluation(s) since step 4" in train("--steps=8")
    assert (status_of(run_dir)["state"], saved_steps(run_dir)[-1]) == ("finished", 6)
    assert "Already finished at step 6 (early stop" in train()
    assert "Finished at step 8. " in train("--set=scores.patience=4")
    assert_each_step_logged_once(run_dir)


def test_steps_without_an_evaluation_cost_no_patience(train):
    assert "Finished at step 8. " in train(*SCORED, "--set=scores={every: 4, patience: 1}")


def test_divergence_ends_the_run(train, run_dir):
    train(*SCORED, "--set=scores.stop_on_divergence=true")
    assert status_of(run_dir)["reason"] == "diverged: error is 9, after 4 at step 4"


def test_where_higher_is_better_a_fall_to_half_is_divergence(tmp_path):
    history, goal, reasons = ScoreHistory(tmp_path), Goal(score="is", higher_is_better=True), []
    for step, value in enumerate([2, 10, 5, 4.9], 1):
        scored = Evaluation(step=step, scores={"is": value}, method={}, ranking=goal, health=goal)
        history.append(scored.model_dump())
        reasons.append(history.reason_to_stop(0, True))
    assert reasons == [None, None, None, "diverged: is is 4.9, after 10 at step 2"]
    assert history.best_steps([1, 2, 3]) == [2]


def test_scores_of_another_method_are_not_compared(train, run_dir):
    train(*SCORED, "--steps=4", "--set=keep_checkpoints=1")
    train("--steps=7", "--set=lr=0.02")
    assert saved_steps(run_dir) == [4, 5, 7]
    assert "resuming from step 5" in train("--checkpoint=best")


def test_an_evaluation_that_is_cut_short_is_made_up_for(train, run_dir, tmp_path, monkeypatch):
    flags = [*SCORED, "--set=scores.every=2", "--set=log_every=3"]
    train(*flags, run_dir=tmp_path / "calm")
    in_chunks = toy.in_chunks

    def asking(*given):
        (run_dir / "stop-requested").touch()
        return in_chunks(*given)

    with monkeypatch.context() as patch:
        patch.setattr(toy, "in_chunks", asking)
        assert "Stopped and saved at step 2 (anyrank stop)" in train(*flags, status=75)
    assert lines_of(run_dir, "scores.jsonl") == []
    train("--steps=4")
    train("--steps=8")
    assert_identical(run_dir, tmp_path / "calm")
    assert losses_of(run_dir) == losses_of(tmp_path / "calm")
    assert lines_of(run_dir, "scores.jsonl") == lines_of(tmp_path / "calm", "scores.jsonl")
