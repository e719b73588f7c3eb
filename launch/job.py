"""The body of a Slurm batch job: start the ranks with srun, then requeue if that would help.

slurm/train.sh and the scripts of `anyrank submit` end in `python -m launch.job [TRAINER] [FLAGS]`.
TERM is left fatal on purpose: scancel sends it here, and a cancelled job must not requeue.
"""

import os
import re
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from common.distributed import network
from common.distributed.hostlist import expand_hosts
from common.errors import ExitStatus, Refusal
from common.runs.outcome import OUTCOME_VARIABLE, Outcome
from launch.lookup import split_trainer
from launch.refusing import refusing
from launch.scripts import RUNNER

MOST_REQUEUES = 100


def main(words: list[str]) -> None:
    env = os.environ
    if "SLURM_JOB_ID" not in env:
        raise Refusal("This is not a Slurm job.", "Submit it with sbatch, or use `anyrank run`.")
    # An array's tasks differ only in their index, which the submitting shell cannot expand.
    words = [word.replace("%a", env.get("SLURM_ARRAY_TASK_ID", "%a")) for word in words]
    module, flags = split_trainer(words)
    limit = _most_requeues(env)
    first_node = expand_hosts(env["SLURM_JOB_NODELIST"])[0]
    env.setdefault("MASTER_ADDR", network.slurm_node_address(first_node))
    env.setdefault("MASTER_PORT", str(network.free_port()))
    if "SLURM_CPUS_PER_TASK" in env:
        # srun does not inherit it.
        env.setdefault("SRUN_CPUS_PER_TASK", env["SLURM_CPUS_PER_TASK"])

    own_file = OUTCOME_VARIABLE not in env
    outcome_file = Path(env.setdefault(OUTCOME_VARIABLE, str(_default_outcome_file(env))))
    outcome_file.unlink(missing_ok=True)
    srun_status = _run_forwarding_usr1(srun_command(module, flags, env))
    outcome = Outcome.read(outcome_file)
    if own_file:
        outcome_file.unlink(missing_ok=True)
    # A script goes on after its loop, and may fail or be interrupted there.
    if (
        outcome is None
        or outcome.state == "running"
        or (outcome.state == "finished" and srun_status and module == RUNNER)
    ):
        outcome = _outcome_from(srun_status)
    if outcome.retry:
        _requeue(env, limit)
    sys.exit(outcome.exit_status)


def srun_command(module: str, flags: list[str], env: Mapping[str, str]) -> list[str]:
    """One rank per task; but a node's only task runs torchrun if it has several GPUs."""
    srun = ["srun", "--kill-on-bad-exit=1", "--export=ALL", sys.executable, "-u", "-m"]
    nodes = int(env.get("SLURM_JOB_NUM_NODES", 1))
    one_task_per_node = re.fullmatch(r"1(\(x\d+\))?", env.get("SLURM_TASKS_PER_NODE", "1"))
    unasked = "SLURM_NTASKS" not in env
    has_gpus = int(env.get("SLURM_GPUS_ON_NODE") or 0) > (0 if nodes > 1 else 1)
    nproc = env.get("ANYRANK_NPROC")
    # With nothing said about tasks, Slurm's variables count CPUs although srun starts one a node.
    one_gpu_each = env.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2] == "1"
    if not (nproc or (has_gpus and (one_task_per_node or unasked) and not one_gpu_each)):
        return [*srun, module, *flags]
    if not (one_task_per_node or unasked):
        raise Refusal(
            "ANYRANK_NPROC starts torchrun in each task, but a node has several tasks.",
            "Use --ntasks-per-node=1, or unset ANYRANK_NPROC.",
        )
    endpoint = f"{env['MASTER_ADDR']}:{env['MASTER_PORT']}"
    options = [
        f"--nnodes={nodes}",
        f"--rdzv-endpoint={endpoint}",
        f"--rdzv-id={env['SLURM_JOB_ID']}",
    ]
    # Restarts are left to requeueing, which also replaces a bad node.
    options += ["--max-restarts=0", *([f"--nproc={nproc}"] if nproc else [])]
    return [*srun, "launch", "run", *options, module, *flags]


def requeue_target(env: Mapping[str, str]) -> str:
    # In one task of an array, SLURM_JOB_ID names the whole array.
    if "SLURM_ARRAY_JOB_ID" in env:
        return f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    return env["SLURM_JOB_ID"]


def _default_outcome_file(env: Mapping[str, str]) -> Path:
    # Any rank may report a failure, so the file must be where all nodes see it.
    return Path(
        f".anyrank-{env['SLURM_JOB_ID']}-{env.get('SLURM_RESTART_COUNT', 0)}.json"
    ).absolute()


def _most_requeues(env: Mapping[str, str]) -> int:
    text = env.get("ANYRANK_MAX_REQUEUES", str(MOST_REQUEUES))
    if not text.isdecimal():
        raise Refusal(f"ANYRANK_MAX_REQUEUES is '{text}'.", "Set it to a whole number.")
    return int(text)


def _run_forwarding_usr1(command: list[str]) -> int:
    with subprocess.Popen(command) as srun:
        signal.signal(signal.SIGUSR1, lambda number, _: srun.send_signal(number))
        return srun.wait()


def _outcome_from(srun_status: int) -> Outcome:
    """Where no rank left a word: it was signalled while starting or killed, or only ran --help."""
    if srun_status in (ExitStatus.STOPPED, 128 + signal.SIGTERM, 128 + signal.SIGUSR1):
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
    shown = subprocess.run(["scontrol", "show", "job", target], capture_output=True, text=True)
    # Requeueing would bring a cancelled job back to life.
    if "JobState=RUNNING" not in shown.stdout:
        return
    print(f"Requeueing job {target} ({count + 1} of at most {limit}).", flush=True)
    if subprocess.run(["scontrol", "requeue", target]).returncode:
        print(f"Slurm would not requeue this job. {by_hand}")


if __name__ == "__main__":
    refusing(main)(sys.argv[1:])
