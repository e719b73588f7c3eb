"""A task for each GPU. Under torchrun, the survivors of a failure would have only 30 s."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from common.distributed.hostlist import expand_counts, expand_hosts
from common.errors import Refusal
from launch.slurm import allocation

NPROC_VARIABLE = "ANYRANK_NPROC"
# They were meant for a node's only task, and srun would apply them to each.
_OF_THE_ONLY_TASK = re.compile(
    r"SLURM_(NTASKS.*|NPROCS|GPUS|GPUS_PER_.*|CPUS_PER_.*|TRES_(PER_TASK|BIND)|GPU_BIND)"
    r"|SRUN_CPUS_PER_TASK"
)
# As in gpu:2, gres:gpu:a100:2, gres/gpu=2 and gpu:a100:2(IDX:0-1). A bare gpu is one.
_GPUS = re.compile(r"\bgpu(?::[^:=,(]+)??(?:[:=](\d+))?(?=[,(]|$)")


@dataclass(frozen=True)
class Tasks:
    """Read once: what Slurm says of the other nodes may shift when one is lost."""

    # By node. Without any, srun lays out the tasks as the job asked.
    counts: dict[str, int] = field(default_factory=dict)
    # By node, unless a step gets the right ones without asking.
    gpus: dict[str, int] = field(default_factory=dict)

    @classmethod
    def of_job(cls, env: Mapping[str, str], job: Mapping[str, str]) -> "Tasks":
        """`job` is scontrol's description, and may be empty."""
        nproc = allocation.number_in(env, NPROC_VARIABLE, 0) if env.get(NPROC_VARIABLE) else 0
        if _has_several_on_a_node(env):
            if nproc:
                raise Refusal(
                    f"{NPROC_VARIABLE} sets the tasks of each node, but this job asks for its own.",
                    f"Use --ntasks-per-node=1, or unset {NPROC_VARIABLE}.",
                )
            return cls()
        if not nproc and env.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2] == "1":
            return cls()
        held, here = allocation.gres_by_node(env), int(env.get("SLURM_GPUS_ON_NODE") or 0)
        nodes = expand_hosts(env["SLURM_JOB_NODELIST"])
        gpus = {node: _gpus_in(held.get(node, "")) for node in nodes}
        gpus = gpus if any(gpus.values()) else dict.fromkeys(nodes, here)
        if not (nproc or any(gpus.values())):
            return cls()
        per_node, *others = (
            _gpus_in(job.get(f"TresPer{of}", "")) for of in ("Node", "Job", "Task")
        )
        # A step inherits such a request, also where an exclusive job holds more.
        if per_node and not any(others):
            return cls(dict.fromkeys(nodes, nproc or per_node))
        return cls({node: nproc or gpus[node] or 1 for node in nodes}, gpus)

    def step_in(self, env: Mapping[str, str], overlaps: bool) -> tuple[list[str], dict[str, str]]:
        """srun's options and environment, for the nodes that `env` has left."""
        if not self.counts:
            # srun does not inherit it.
            cpus = env.get("SLURM_CPUS_PER_TASK")
            return [], {**({"SRUN_CPUS_PER_TASK": cpus} if cpus else {}), **env}
        nodes = expand_hosts(env["SLURM_JOB_NODELIST"])
        counts = [self.counts[node] for node in nodes]
        step = {name: value for name, value in env.items() if not _OF_THE_ONLY_TASK.fullmatch(name)}
        options = [f"--ntasks={sum(counts)}", *self._asking_for_gpus(overlaps)]
        if len(set(counts)) == 1:
            options += [f"--nodes={len(nodes)}", f"--ntasks-per-node={counts[0]}"]
        else:
            hosts = (node for node in nodes for _ in range(self.counts[node]))
            options += ["--distribution=arbitrary", f"--nodelist={','.join(hosts)}"]
            # That list alone says how many nodes there are.
            step.pop("SLURM_NNODES", None)
            step.pop("SLURM_JOB_NUM_NODES", None)
        cpus_of_nodes = expand_counts(env.get("SLURM_JOB_CPUS_PER_NODE", "1"))
        if any(have < need for have, need in zip(cpus_of_nodes, counts, strict=False)):
            options.append("--overcommit")
        if max(counts) > 1 and "SLURM_CPU_BIND" not in env:
            # A site's default may bind each task, with its loaders, to one core.
            options.append("--cpu-bind=none")
        return options, step

    def _asking_for_gpus(self, overlaps: bool) -> list[str]:
        """So that each task sees all of its node's, which NCCL needs to reach them directly."""
        counts = list(self.gpus.values())
        if len(set(counts)) < 2:
            return [f"--gpus-per-node={counts[0]}"] if any(counts) else []
        if not overlaps:
            return [f"--gpus={sum(counts)}"]
        # Slurm 22.05 shares out an overlapping step's total wrongly, and with --gpu-bind=none it
        # would show other jobs' GPUs too. To tasks that share all CPUs, the same GPUs are closest.
        return ["--gpus-per-task=1", "--gpu-bind=closest"]


def _has_several_on_a_node(env: Mapping[str, str]) -> bool:
    if env.get("SLURM_NTASKS_PER_NODE", "1") != "1" or "SLURM_NTASKS_PER_GPU" in env:
        return True
    # With nothing said about tasks, Slurm's variables count CPUs although srun starts one a node.
    return "SLURM_NTASKS" in env and max(expand_counts(env.get("SLURM_TASKS_PER_NODE", "1"))) > 1


def _gpus_in(resources: str) -> int:
    return sum(int(count or 1) for count in _GPUS.findall(resources))
