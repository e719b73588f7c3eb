"""The short form of `make habits`."""

import runpy
from contextlib import suppress

import pytest

from common.training.run import Run
from tests.habits import on_real_ranks, outcome_of, pairs
from tests.support.habits import HABITS

# Each takes another way between the ranks.
ON_RANKS = [
    ("a centre with its own all-reduce", "a queue of the first micro-batch"),
    ("a count of calls in a number", "a cache that grows"),
    ("eval() on the first rank only", "a timer in an attribute"),
    ("an array in a module", "a cache that grows"),
    ("a pool of fakes",),
    ("an all-reduce for logging",),
]


@pytest.mark.parametrize("name", HABITS)
def test_each_habit_resumes_or_is_named(name, tmp_path, capsys):
    def train(script, _ranks, env):
        with pytest.MonkeyPatch.context() as patch, suppress(SystemExit):
            for key, value in env.items():
                patch.setenv(key, value)
            try:
                runpy.run_path(str(script))
            except Exception as error:
                Run._current.__exit__(type(error), error, None)
        return "".join(capsys.readouterr())

    outcome = outcome_of([name], tmp_path, train, (1, 1))
    is_harmless_alone = name == "an all-reduce for logging"
    assert (outcome == "equal") == (is_harmless_alone or not HABITS[name].named)


@pytest.mark.ranks
@pytest.mark.parametrize("names", [*ON_RANKS, *pairs(4, seed=1)], ids=" + ".join)
def test_habits_on_other_counts(names, tmp_path):
    is_sound = not any(HABITS[name].named for name in names)
    assert (on_real_ranks(names, 0, tmp_path) == "equal") == is_sound
