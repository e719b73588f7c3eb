"""What a running Slurm job can learn about its own allocation."""

import json
import os
import re
import subprocess
from collections.abc import Mapping, MutableMapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from common.distributed.hostlist import expand_counts, expand_hosts
from common.errors import Refusal

_ANSWER_SECONDS = 60
_PROBE_SECONDS = 20
# With less time left, the warning may have been sent while no rank was there to get it.
_LAST_MINUTES = re.compile(r"[01]?:\d\d|INVALID")
# They would make srun ask for the ranks' resources.
_REQUESTS = ("SLURM_GPUS", "SLURM_TRES", "SLURM_NTASKS", "SLURM_CPUS", "SLURM_MEM", "SRUN_")


def number_in(env: Mapping[str, str], name: str, default: int) -> int:
    text = env.get(name, str(default))
    if not text.isdecimal():
        raise Refusal(f"{name} is '{text}'.", "Set it to a whole number.")
    return int(text)


def requeue_target(env: Mapping[str, str]) -> str:
    # In one task of an array, SLURM_JOB_ID names the whole array.
    if "SLURM_ARRAY_JOB_ID" in env:
        return f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    return env["SLURM_JOB_ID"]


def release() -> str:
    return _output_of("srun", "--version").strip() or "Slurm, but srun does not answer"


def requeue(env: Mapping[str, str]) -> bool:
    """False also if Slurm does not answer."""
    with suppress(OSError, subprocess.TimeoutExpired):
        command = ["scontrol", "requeue", requeue_target(env)]
        return subprocess.run(command, timeout=_ANSWER_SECONDS).returncode == 0
    return False


def describe_job(env: Mapping[str, str]) -> dict[str, str]:
    shown = _output_of("scontrol", "show", "job", requeue_target(env))
    return dict(reversed(re.findall(r"(?<!\S)([\w/:]+)=(\S*)", shown)))


def gres_by_node(env: Mapping[str, str]) -> dict[str, str]:
    shown = _output_of("scontrol", "--details", "show", "job", requeue_target(env))
    lines = re.findall(r"^ *Nodes=(\S+) .*\bGRES=(\S*)", shown, re.MULTILINE)
    return {node: gres for nodes, gres in lines for node in expand_hosts(nodes)}


def is_ending(env: Mapping[str, str]) -> bool:
    job = describe_job(env)
    if job.get("JobState") != "RUNNING" or job.get("PreemptTime", "None") != "None":
        return True
    left = _output_of("squeue", "--noheader", "--format=%L", f"--jobs={requeue_target(env)}")
    return bool(_LAST_MINUTES.fullmatch(left.strip()))


def small_step_on(nodes: Sequence[str]) -> list[str]:
    """An srun for one task a node, beside the ranks. Run it `without_requests`."""
    places = [f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}", f"--nodelist={','.join(nodes)}"]
    return ["srun", "--overlap", "--kill-on-bad-exit=0", "--mem=0", "--gres=none", *places]


def without_requests(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if not name.startswith(_REQUESTS)}


def output_on(nodes: Sequence[str], *command: str) -> str:
    return _output_of(*small_step_on(nodes), *command, seconds=_PROBE_SECONDS)


def working_nodes(env: Mapping[str, str]) -> list[str]:
    """They are tried, since Slurm takes minutes to notice that one is lost."""

    def work(*nodes: str) -> bool:
        return output_on(nodes, "echo", "up").count("up") == len(nodes)

    used = expand_hosts(env["SLURM_JOB_NODELIST"])
    held = expand_hosts(describe_job(env).get("NodeList") or env["SLURM_JOB_NODELIST"])
    nodes = [node for node in used if node in held]
    if nodes and work(*nodes):
        return nodes
    with ThreadPoolExecutor(32) as threads:
        return [node for node, works in zip(nodes, threads.map(work, nodes), strict=True) if works]


def fewest_nodes(env: Mapping[str, str]) -> int | None:
    """The minimum that the job asked for, if Slurm tells."""
    asked = describe_job(env).get("ReqTRES", "")
    # Older releases show it only here.
    with suppress(ValueError, KeyError, StopIteration):
        jobs = () if asked else json.loads(_output_of("squeue", "--json"))["jobs"]
        asked = (
            asked
            or next(j for j in jobs if str(j["job_id"]) == env["SLURM_JOB_ID"])["tres_req_str"]
        )
    found = re.search(r"\bnode=(\d+)", asked)
    return int(found[1]) if found else None


def shrink_to(nodes: list[str], env: MutableMapping[str, str]) -> None:
    """Rewrite the variables from which srun lays out a step. Each node keeps its tasks."""
    before = expand_hosts(env["SLURM_JOB_NODELIST"])
    for name in {"SLURM_TASKS_PER_NODE", "SLURM_JOB_CPUS_PER_NODE"} & env.keys():
        counts = dict(zip(before, expand_counts(env[name]), strict=False))
        kept = [str(counts.get(node, 1)) for node in nodes]
        env[name] = f"{kept[0]}(x{len(kept)})" if len(set(kept)) == 1 else ",".join(kept)
    for name in {"SLURM_NTASKS", "SLURM_NPROCS"} & env.keys():
        env[name] = str(sum(expand_counts(env["SLURM_TASKS_PER_NODE"])))
    env["SLURM_JOB_NODELIST"] = env["SLURM_NODELIST"] = ",".join(nodes)
    env["SLURM_JOB_NUM_NODES"] = env["SLURM_NNODES"] = str(len(nodes))


def _output_of(*command: str, seconds: float | None = None) -> str:
    with suppress(OSError, subprocess.TimeoutExpired):
        return subprocess.run(
            command,
            env=without_requests(os.environ),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=seconds or _ANSWER_SECONDS,
        ).stdout
    return ""
