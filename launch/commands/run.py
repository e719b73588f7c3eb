"""anyrank run"""

import logging
import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from common.credentials import without_credentials
from common.distributed import network
from common.errors import ExitStatus, Failure, Refusal
from common.runs.outcome import OUTCOME_VARIABLE, SIGNALS_ARE_FINAL_VARIABLE, Outcome
from common.settings.documents import read_document
from common.settings.run import RunSettings
from launch.commands.status import status
from launch.flag_words import split_flags, values_of
from launch.lookup import split_trainer
from launch.scripts import RUNNER
from launch.slurm.allocation import number_in
from launch.sweep import Sweep, SweepOption
from launch.torchrun_patience import LIMIT_VARIABLE, SAVING_SECONDS, patient_torchrun


def run(
    context: typer.Context,
    trainer: Annotated[str, Argument(help="biggan, or your module or script. Flags follow.")],
    nproc: Annotated[
        int | None,
        Option(
            "--nproc",
            "--nproc-per-node",
            "--nproc_per_node",
            min=1,
            help="Processes on this node. Default: one per visible GPU, or one.",
        ),
    ] = None,
    nnodes: Annotated[str, Option(metavar="N|MIN:MAX", help="Run this on each node.")] = "1",
    rdzv_endpoint: Annotated[
        str | None, Option(metavar="HOST[:PORT]", help="A node that stays for the whole run.")
    ] = None,
    rdzv_id: Annotated[str, Option(help="Tells apart jobs that share an endpoint.")] = "anyrank",
    max_restarts: Annotated[int, Option(min=0, help="After crashes, hangs and lost nodes.")] = 3,
    signal_status: Annotated[
        int,
        Option(min=3, max=255, help="The exit status after a signal. `anyrank stop` gives 75."),
    ] = int(ExitStatus.STOPPED),
    sweep: SweepOption = None,
) -> None:
    """Train under torchrun, with restarts after crashes and a true exit status."""
    module, flags = split_trainer([trainer, *context.args])
    elastic = _is_elastic(nnodes)
    if nnodes not in ("1", "1:1") and not rdzv_endpoint:
        raise Refusal(
            "Several nodes need a place to meet.",
            "Add --rdzv-endpoint HOST:PORT, the same on every node.",
        )
    if sweep:
        own = [f"--nnodes={nnodes}", f"--max-restarts={max_restarts}"]
        own += [f"--nproc={nproc}"] * bool(nproc)
        own += [f"--rdzv-endpoint={rdzv_endpoint}"] * bool(rdzv_endpoint)
        runs = Sweep.of(module, flags, sweep)
        raise typer.Exit(_one_after_another(runs, own, rdzv_id, signal_status))
    # With the store shared between agent and workers, a node that joins kills the whole job.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    os.environ[LIMIT_VARIABLE] = str(number_in(os.environ, LIMIT_VARIABLE, SAVING_SECONDS))
    if not elastic:
        os.environ[SIGNALS_ARE_FINAL_VARIABLE] = "1"
    # torchrun would die of USR1 and leave its workers behind.
    signal.signal(signal.SIGUSR1, lambda *_: signal.raise_signal(signal.SIGTERM))
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit(signal_status))

    nproc = nproc or _visible_gpus(flags) or 1
    if nproc > 1:
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    options = [f"--max-restarts={max_restarts}", f"--nnodes={nnodes}"]
    options += _meeting_place(rdzv_endpoint, rdzv_id, _rendezvous_timeout(flags))
    with tempfile.TemporaryDirectory(prefix="anyrank-") as scratch:
        outcome_file = Path(os.environ.setdefault(OUTCOME_VARIABLE, f"{scratch}/outcome.json"))
        while True:
            outcome_file.unlink(missing_ok=True)
            own = [f"--nproc-per-node={nproc}", f"--log-dir={scratch}/on-{nproc}"]
            ended = _torchrun([*options, *own, "-m", module, "--", *flags], outcome_file)
            if ended == ExitStatus.STOPPED and not _is_stopped_for_good(outcome_file):
                raise typer.Exit(signal_status)
            # Other nodes have given up by now, so only a single one starts again.
            cards = _sound_cards(nproc, outcome_file) if max_restarts and nnodes == "1" else []
            if not cards:
                raise typer.Exit(ended)
            nproc, os.environ["CUDA_VISIBLE_DEVICES"] = len(cards), ",".join(cards)
            print(f"Starting again on the {nproc} other GPU(s).", flush=True)


def _is_stopped_for_good(outcome_file: Path) -> bool:
    outcome = Outcome.read(outcome_file)
    return bool(outcome and outcome.state == "stopped" and not outcome.retry)


def _sound_cards(nproc: int, outcome_file: Path) -> list[str]:
    """The others, if the attempt was refused for faulty cards."""
    outcome = Outcome.read(outcome_file)
    culprits = outcome.faulty if outcome else []
    faulty = {culprit.device.split()[0] for culprit in culprits if culprit.gpu_uuid}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(nproc)))
    cards = enumerate(visible.split(",")[:nproc])
    return [card for number, card in cards if faulty and f"cuda:{number}" not in faulty]


def _one_after_another(sweep: Sweep, options: list[str], rdzv_id: str, signal_status: int) -> int:
    """One that fails does not hold up the rest, but a stop ends them all."""
    sweep.check()
    options = [*options, f"--signal-status={signal_status}"]
    runs, statuses = sweep.runs(), []
    for number, flags in enumerate(runs, 1):
        print(
            f"Run {number} of {len(runs)}: {without_credentials(values_of(flags, '--run-dir')[0])}",
            flush=True,
        )
        command = [sys.executable, "-m", "launch", "run", *options, f"--rdzv-id={rdzv_id}-{number}"]
        trainer = [] if sweep.module == RUNNER else [sweep.module]
        with subprocess.Popen([*command, *trainer, *flags]) as child:
            for stop in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
                signal.signal(stop, lambda *_, child=child: child.terminate())
            statuses.append(child.wait())
        if statuses[-1] == ExitStatus.STOPPED:
            return ExitStatus.STOPPED
        if statuses[-1] in (signal_status, -signal.SIGTERM, -signal.SIGINT):
            return signal_status
    with suppress(Refusal):
        status([Path(sweep.folder)])
    return next((max(ended, ExitStatus.FAILED) for ended in statuses if ended), ExitStatus.FINISHED)


def _rendezvous_timeout(flags: list[str]) -> float | None:
    """As far as the command line says. The ranks refuse what is wrong with it."""
    given = None
    with suppress(Refusal, TypeError, ValueError):
        for file in values_of(flags, "--config")[-1:]:
            given = read_document(Path(file)).get("rendezvous_timeout")
        for key, _, value in (word.partition("=") for word in values_of(flags, "--set")):
            given = value if key.strip() == "rendezvous_timeout" else given
        return float(given) if given and 1 <= float(given) < math.inf else None
    return None


def _torchrun(arguments: list[str], outcome_file: Path) -> int:
    """In this process, so that there is no second one to kill or to orphan."""
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.elastic.rendezvous import RendezvousError

    # The workers have said what happened; torchrun would only add its own tracebacks.
    logging.disable(logging.ERROR)
    try:
        with patient_torchrun(outcome_file, int(os.environ[LIMIT_VARIABLE])):
            torchrun.run(torchrun.parse_args(arguments))
    except SignalException:
        outcome = Outcome.read(outcome_file)
        return (
            ExitStatus.STOPPED if not outcome or outcome.state == "running" else outcome.exit_status
        )
    except ChildFailedError as error:
        outcome = Outcome.read(outcome_file)
        # A script may still fail after its training has finished.
        if outcome and outcome.state not in ("running", "finished"):
            return outcome.exit_status
        _, first = error.get_first_failure()
        how = first.signal_name() if first.exitcode < 0 else f"exit status {first.exitcode}"
        raise Failure(
            f"A worker on {socket.gethostname()} ended with {how}, and no restart is left.",
            "The same command resumes from the last checkpoint.",
        ) from None
    except (RendezvousError, RuntimeError) as error:
        # After a stop or a refusal, the first node to give up closes the rendezvous on the rest.
        outcome = Outcome.read(outcome_file)
        if outcome and outcome.state not in ("running", "failed"):
            return outcome.exit_status
        raise Failure(
            f"This node could not meet the others: {type(error).__name__} {error}",
            "Give every node the same --nnodes and --rdzv-endpoint, and keep that host running.",
        ) from None
    return ExitStatus.FINISHED


def _is_elastic(nnodes: str) -> bool:
    fewest, _, most = nnodes.partition(":")
    most = most or fewest
    if not (fewest.isdecimal() and most.isdecimal() and 0 < int(fewest) <= int(most)):
        raise Refusal(
            f"--nnodes is '{nnodes}'.", "Give a number such as 2, or a range such as 1:4."
        )
    return int(fewest) < int(most)


def _visible_gpus(flags: list[str]) -> int:
    flags, _ = split_flags(flags)
    if "--device cpu" in " ".join(flags) or "device=cpu" in " ".join(flags):
        return 0
    import torch

    return torch.cuda.device_count()


def _meeting_place(endpoint: str | None, name: str, timeout: float | None) -> list[str]:
    if endpoint is None:
        return ["--standalone", "--local-addr=127.0.0.1"]
    host = endpoint.rpartition(":")[0].strip("[]") or endpoint
    options = ["--rdzv-backend=c10d", f"--rdzv-endpoint={endpoint}", f"--rdzv-id={name}"]
    # By default an agent waits only 60 s for the endpoint's host, and 600 s for the other nodes.
    patience = math.ceil(timeout or RunSettings().rendezvous_timeout)
    address = _address_towards(host, patience)
    conf = [f"read_timeout={patience}", *[f"join_timeout={patience}"] * bool(timeout)]
    # torchrun knows its own host only by name, and would announce a name that peers may not know.
    if network.is_loopback(address) and not host.startswith(("127.", "localhost")):
        address = host
    elif address == socket.getaddrinfo(host, None)[0][4][0] and not network.is_loopback(address):
        conf.append("is_host=1")
    return [*options, f"--local-addr={address}", f"--rdzv-conf={','.join(conf)}"]


def _address_towards(host: str, patience: float) -> str:
    """A pod's name is known only once that pod has started."""
    deadline, has_warned = time.monotonic() + patience, False
    while True:
        try:
            return network.address_towards(host)
        except OSError as error:
            cause = f"Cannot reach {host}: {error.strerror or error}."
            if time.monotonic() > deadline:
                raise Failure(cause, "Check --rdzv-endpoint.") from None
            if not has_warned:
                print(f"{cause} Trying on for {patience} s.", file=sys.stderr, flush=True)
        has_warned = True
        time.sleep(1)
