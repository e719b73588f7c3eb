"""The body of a Slurm batch job: start the ranks with srun, and again or requeued if that helps.

slurm/train.sh and the scripts of `anyrank submit` end in `python -m launch.job [TRAINER] [FLAGS]`.
TERM is left fatal on purpose: scancel sends it here, and a cancelled job must not requeue.
"""

import atexit
import itertools
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from common.distributed import network
from common.distributed.hostlist import expand_hosts
from common.errors import ExitStatus, Refusal
from common.identity import RELAUNCH_VARIABLE
from common.runs.outcome import OUTCOME_VARIABLE, Outcome
from common.runs.remote.folder import open_run
from launch.flag_words import values_of, without
from launch.lookup import split_trainer
from launch.refusing import refusing
from launch.scripts import RUNNER
from launch.slurm import allocation
from launch.slurm.allocation import number_in, requeue_target
from launch.slurm.inherited import misleading
from launch.slurm.rank_command import srun_command
from launch.slurm.requeue_watcher import RequeueWatchers
from launch.slurm.tasks import Tasks
from launch.sweep import Sweep

MOST_REQUEUES = 100
MOST_RESTARTS = 20
_OF_SIGNALS = (ExitStatus.STOPPED, 128 + signal.SIGTERM, 128 + signal.SIGUSR1)
# For ranks to leave by themselves, once one of them has said how the attempt ended.
_LEAVING_SECONDS = 10


def main(words: list[str]) -> None:
    env = os.environ
    if "SLURM_JOB_ID" not in env:
        raise Refusal("This is not a Slurm job.", "Submit it with sbatch, or use `anyrank run`.")
    # An array's tasks differ only in their index, which the submitting shell cannot expand.
    words = [word.replace("%a", env.get("SLURM_ARRAY_TASK_ID", "%a")) for word in words]
    module, flags = split_trainer(words)
    if options := values_of(flags, "--sweep"):
        flags = _own_run_of(Sweep.of(module, without(flags, "--sweep"), options), env)
    described = allocation.describe_job(env)
    for name in misleading(env, described):
        del env[name]
    most_requeues = number_in(env, "ANYRANK_MAX_REQUEUES", MOST_REQUEUES)
    most_restarts = number_in(env, "ANYRANK_MAX_RESTARTS", MOST_RESTARTS)
    fewest = number_in(env, "ANYRANK_MIN_NODES", 0)
    tasks = Tasks.of_job(env, described)
    job, deputies = dict(env), RequeueWatchers()
    atexit.register(deputies.dismiss)
    for restarts in itertools.count(1):
        deputies.keep_posted(job)
        outcome = _attempt(module, flags, dict(job), tasks)
        if outcome.state != "failed" and not outcome.faulty:
            break
        faulty = {culprit.host for culprit in outcome.faulty}
        before = expand_hosts(job["SLURM_JOB_NODELIST"])
        nodes = [node for node in allocation.working_nodes(job) if node not in faulty]
        # A lost node is not the run's fault, and cannot be lost twice.
        outcome.retry |= len(nodes) < len(before)
        if not outcome.retry or restarts > most_restarts or allocation.is_ending(job):
            break
        if len(nodes) < len(before):
            fewest = fewest or allocation.fewest_nodes(job) or len(before)
            if len(nodes) < fewest:
                print(f"Only {len(nodes)} of the {fewest} nodes that this job needs are left.")
                # A requeue could bring the same nodes again.
                outcome.retry = not faulty
                break
            allocation.shrink_to(nodes, job)
        job[RELAUNCH_VARIABLE] = str(restarts)
        count = f"{restarts} of at most {most_restarts}"
        print(f"Starting again on {len(nodes)} node(s) of this job ({count}).", flush=True)
    if outcome.retry:
        _requeue(env, most_requeues)
    sys.exit(outcome.exit_status)


def _own_run_of(sweep: Sweep, env: Mapping[str, str]) -> list[str]:
    runs = sweep.runs()
    index = number_in(env, "SLURM_ARRAY_TASK_ID", len(runs))
    if index >= len(runs):
        raise Refusal(
            f"This sweep has {len(runs)} runs, each of which is a task of an array.",
            f"Give sbatch --array=0-{len(runs) - 1}, or use `anyrank submit`.",
        )
    return runs[index]


def _attempt(module: str, flags: list[str], env: dict[str, str], tasks: Tasks) -> Outcome:
    first_node = expand_hosts(env["SLURM_JOB_NODELIST"])[0]
    env.setdefault("MASTER_ADDR", network.slurm_node_address(first_node))
    env.setdefault("MASTER_PORT", str(network.free_port()))
    own_file = OUTCOME_VARIABLE not in env
    outcome_file = Path(env.setdefault(OUTCOME_VARIABLE, str(_default_outcome_file(env))))
    outcome_file.unlink(missing_ok=True)
    layout, of_the_step = tasks.step_in(env, overlaps=RELAUNCH_VARIABLE in env)
    srun_status = _run(srun_command(module, flags, env, layout), of_the_step, outcome_file)
    outcome = Outcome.read(outcome_file)
    if srun_status and (outcome is None or outcome.state == "running"):
        outcome = _outcome_on_other_nodes(outcome_file, env) or outcome
    if own_file:
        outcome_file.unlink(missing_ok=True)
    # A script goes on after its loop, and may fail or be interrupted there.
    if outcome is None or (outcome.state == "finished" and srun_status and module == RUNNER):
        return _outcome_from(srun_status)
    if outcome.state == "running" and outcome.run_dir and srun_status not in _OF_SIGNALS:
        return _after_all_died(outcome, srun_status)
    return _outcome_from(srun_status) if outcome.state == "running" else outcome


def _default_outcome_file(env: Mapping[str, str]) -> Path:
    # Any rank may report a failure, so the file is best where all nodes see it.
    counts = (env.get(name, "0") for name in ("SLURM_RESTART_COUNT", RELAUNCH_VARIABLE))
    return Path(f".anyrank-{env['SLURM_JOB_ID']}-{'-'.join(counts)}.json").absolute()


def _run(command: list[str], env: Mapping[str, str], outcome_file: Path) -> int:
    """A rank that is frozen, or on a lost node, would keep srun waiting for good."""
    with subprocess.Popen(command, env=env) as srun:
        signal.signal(signal.SIGUSR1, lambda number, _: srun.send_signal(number))
        seconds = 0
        while True:
            with suppress(subprocess.TimeoutExpired):
                return srun.wait(1)
            outcome = Outcome.read(outcome_file)
            seconds += bool(outcome and outcome.state in ("failed", "stopped", "refused"))
            if seconds == _LEAVING_SECONDS:
                srun.terminate()
            elif seconds > 2 * _LEAVING_SECONDS:
                srun.kill()


def _outcome_on_other_nodes(file: Path, env: Mapping[str, str]) -> Outcome | None:
    """The rank that spoke may have written to a disk of its own."""
    nodes = allocation.working_nodes(env) if int(env.get("SLURM_JOB_NUM_NODES", 1)) > 1 else []
    as_one_line = ["sh", "-c", 'tr -d "\\n" < "$0"; echo', str(file)]
    for line in allocation.output_on(nodes, *as_one_line).splitlines() if nodes else ():
        with suppress(ValueError):
            if (outcome := Outcome.model_validate_json(line)).state != "running":
                return outcome
    return None


def _after_all_died(last_word: Outcome, srun_status: int) -> Outcome:
    try:
        folder = open_run(Path(str(last_word.run_dir)))
    except Refusal as refusal:
        print(f"Failed: Every rank ended without a word. {refusal.cause}")
        return Outcome(state="failed", reason=refusal.cause)
    saved = max(folder.checkpoints.steps(), default=0)
    reason = f"Every rank ended without a word, and srun with status {srun_status}."
    resumes = f"The same command resumes from step {saved}." if saved else "Nothing was saved."
    print(f"Failed: {reason}\nLook for the out-of-memory killer in dmesg or sacct. {resumes}")
    if (status := folder.read_status()) and status.state == "running":
        status.state, status.reason, status.last_error = "failed", reason, reason
        folder.write_status(status)
    return Outcome(state="failed", reason=reason, retry=saved > (last_word.step or 0))


def _outcome_from(srun_status: int) -> Outcome:
    """Where no rank left a word: it was signalled while starting or killed, or only ran --help."""
    if srun_status in _OF_SIGNALS:
        return Outcome(state="stopped", retry=True)
    if srun_status == ExitStatus.REFUSED:
        return Outcome(state="refused")
    return Outcome(state="failed" if srun_status else "finished")


def _requeue(env: Mapping[str, str], limit: int) -> None:
    target, count = requeue_target(env), int(env.get("SLURM_RESTART_COUNT", 0))
    by_hand = "Submit the same command again to continue."
    if count >= limit:
        print(f"Not requeued: that has happened {count} times (ANYRANK_MAX_REQUEUES). {by_hand}")
        return
    # Requeueing would bring a cancelled job back to life.
    if allocation.describe_job(env).get("JobState") != "RUNNING":
        return
    print(f"Requeueing job {target} ({count + 1} of at most {limit}).", flush=True)
    if not allocation.requeue(env):
        print(f"Slurm would not requeue this job, or did not answer. {by_hand}")


if __name__ == "__main__":
    refusing(main)(sys.argv[1:])
