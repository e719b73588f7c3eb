"""Ways to leave a loop, and what each is taken for. It runs on any Python, without torch."""

import contextlib
import importlib.util
import itertools
import sys
from pathlib import Path

_FILE = Path(__file__).parents[2] / "common/training/loop_exit.py"
leaving = importlib.util.module_from_spec(
    spec := importlib.util.spec_from_file_location("l", _FILE)
)
spec.loader.exec_module(leaving)


class Steps:
    verdict = consumer = None

    def __iter__(self):
        return self._steps(leaving.is_begun_by_a_for())

    def _steps(self, is_direct):
        self.consumer = leaving.Consumer()
        if is_direct and not self.consumer.is_behind_generators:
            self.consumer = None
        try:
            yield from range(9)
        except GeneratorExit:
            self.verdict = leaving.loop_exit_kind(1).name

    def outcome(self):
        consumer = self.consumer
        if self.verdict == "RAN_OUT" and not (consumer and consumer.has_a_generator_that_catches()):
            return "break"
        if self.verdict == "BREAK":
            return "break"
        if self.verdict == "EXCEPTION" or not consumer or consumer.has_raised():
            return "exception"
        return "unsure" if self.consumer.may_have_caught() else "break"


def like_tqdm(steps):
    try:
        for step in steps:  # noqa: UP028
            yield step
    finally:
        len("")


def closing_it(steps):
    iterator = iter(steps)
    try:
        for step in iterator:  # noqa: UP028
            yield step
    finally:
        iterator.close()


def guarded(steps):
    for step in steps:
        with contextlib.nullcontext():
            try:
                yield step
            finally:
                len("")


def delegating(steps):
    yield from steps


def failing_inside(steps, fail):
    for step in steps:
        with contextlib.nullcontext():
            fail()
        yield step


def breaking_inside(steps, fail):
    for step in steps:
        yield step
        fail()
        break


WRAPPERS = [
    lambda steps: steps,
    enumerate,
    like_tqdm,
    closing_it,
    guarded,
    delegating,
    lambda steps: enumerate(like_tqdm(step for step in steps)),
]


def plain(steps, fail):
    for _ in WRAP(steps):
        fail()
        break


def returning(steps, fail):
    for _ in WRAP(steps):
        try:
            fail()
        finally:
            len("")
        return


def after_a_caught_error(steps, fail):
    kept = []
    for _ in WRAP(steps):
        try:
            raise IndexError
        except IndexError as error:
            kept.append(error)
        fail()
        break


def sliced(steps, fail):
    for _ in itertools.islice(WRAP(steps), 2):
        fail()


def in_a_generator(steps, fail):
    for _ in like_tqdm(failing_inside(WRAP(steps), fail)):
        break


def by_the_generator(steps, fail):
    for _ in breaking_inside(WRAP(steps), fail):
        pass


def caught_in_a_generator(steps, fail):
    def catching():
        numbered = enumerate(WRAP(steps))
        try:
            for step in numbered:
                fail()
                yield step
                break
        except KeyError:
            pass

    for _ in catching():
        pass


def held(steps, fail):
    numbered = enumerate(WRAP(steps))
    for _ in numbered:
        fail()
        break


def held_and_caught(steps, fail):
    numbered = enumerate(WRAP(steps))
    try:
        for _ in numbered:
            fail()
            break
    except KeyError:
        pass


def held_with_a_later_error(steps, fail):
    numbered = enumerate(WRAP(steps))
    for _ in numbered:
        fail()
        break
    raise KeyError


def fail():
    raise KeyError


LOOPS = [plain, returning, after_a_caught_error, sliced, in_a_generator, by_the_generator]
LOOPS += [caught_in_a_generator, held, held_and_caught, held_with_a_later_error]
wrong = []
for (number, WRAP), loop, fails in itertools.product(enumerate(WRAPPERS), LOOPS, (False, True)):  # noqa: B007
    steps = Steps()
    with contextlib.suppress(KeyError):
        loop(steps, fail if fails else int)
    right = (
        "unsure"
        if loop in (held_and_caught, caught_in_a_generator)
        else "exception"
        if fails
        else "break"
    )
    if steps.outcome() != right:
        wrong.append(f"{loop.__name__}, wrapper {number}: {steps.outcome()}, not {right}")
print(*wrong or ["All are right."], sep="\n")
sys.exit(bool(wrong))
