import os
import threading
import time

import pytest

from common.errors import Failure, Refusal
from common.identity import JobId, ProcessId
from common.runs.claims import FolderClaims, Holder
from common.runs.lease import Lease
from tests.support.runs import saved_steps, status_of
from tests.support.toy import Toy

ME = ProcessId.of(os.getpid())
ELSEWHERE = ME.model_copy(update={"machine": "another", "host": "far"})


def leave_claim(folder, process, age=0, **job):
    file = folder / "1" / "held.json"
    file.parent.mkdir(parents=True)
    file.write_text(Holder(process=process, job=JobId(**job)).model_dump_json())
    os.utime(file, (time.time() - age,) * 2)


def takes_over(folder, job=None, expiry=3600):
    lease = Lease(folder, job or JobId(), expiry)
    held = lease.is_held() and FolderClaims(folder).current().holder.process.pid == ME.pid
    lease.release()
    return held


def test_a_second_live_run_is_refused_and_touches_nothing(train, run_dir):
    train("--steps", 2)
    before, lease = status_of(run_dir), Lease(run_dir / ".lease", JobId())
    assert f"in use by a live run (process {os.getpid()}" in train("--steps", 4, status=2)
    assert status_of(run_dir) == before
    lease.check()
    lease.release()
    assert "Finished at step 4" in train("--steps", 4)


def test_a_dead_holder_on_this_host_is_replaced_even_if_its_pid_was_reused(tmp_path):
    leave_claim(tmp_path, ME.model_copy(update={"started": ME.started - 100}))
    assert takes_over(tmp_path)


def test_an_earlier_attempt_of_the_same_job_is_replaced(tmp_path):
    leave_claim(tmp_path / "slurm", ELSEWHERE, slurm_job="7")
    assert takes_over(tmp_path / "slurm", JobId(slurm_job="7", slurm_restarts=1))
    leave_claim(tmp_path / "torchrun", ELSEWHERE, agents=(ELSEWHERE, ME))
    assert takes_over(tmp_path / "torchrun", JobId(agents=(ME,)))


def test_another_step_of_the_same_job_is_no_earlier_attempt(tmp_path):
    lease = Lease(tmp_path, JobId(slurm_job="7"))
    with pytest.raises(Refusal, match="in use"):
        Lease(tmp_path, JobId(slurm_job="7"))
    lease.release()


def test_a_holder_elsewhere_is_replaced_only_once_its_heartbeat_expires(tmp_path):
    leave_claim(tmp_path, ELSEWHERE)
    beat = FolderClaims(tmp_path).current().heartbeat
    assert takes_over(tmp_path, expiry=0.3)
    assert time.time() - beat > 0.3


def test_clocks_need_not_agree(tmp_path):
    leave_claim(tmp_path, ELSEWHERE, age=-3600)
    assert takes_over(tmp_path, expiry=0.3)


def test_a_holder_that_is_leaving_is_waited_for(tmp_path):
    lease = Lease(tmp_path, JobId())
    lease.announce_leaving()
    threading.Timer(1.5, lease.release).start()
    assert takes_over(tmp_path)


def test_a_replaced_holder_knows_it(tmp_path):
    old = Lease(tmp_path, JobId(slurm_job="7"))
    assert takes_over(tmp_path, JobId(slurm_job="7", slurm_restarts=1))
    with pytest.raises(Failure, match="taken over"):
        old.check()
    old.release()


def test_a_run_that_lost_its_lease_publishes_nothing(train, run_dir):
    class Usurped(Toy):
        def step(self, step):
            super().step(step)
            if step.index == 2:
                (run_dir / ".lease" / "9").mkdir()

    assert "taken over" in train(
        "--save-every", 3, "--set", "log_every=0", trainer=Usurped, status=1
    )
    assert saved_steps(run_dir) == []
    assert status_of(run_dir)["state"] == "running"
