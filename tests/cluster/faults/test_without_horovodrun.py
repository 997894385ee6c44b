"""Under another launcher, rank 0 hosts the server, and no agent can say why a rank is silent."""

import pytest
from fault_injection.faults import FAULTS, check_errors
from fault_injection.job import SILENCE_LIMIT, Job, static_worker
from fault_injection.suspensions import suspend

SILENT = f"has not answered for {SILENCE_LIMIT} s: it is stopped or frozen,.*"
CAUSES = {
    0: rf"rank 0, which hosts the rendezvous server at \S+ {SILENT}",
    2: f"rank 2 on h3 {SILENT}",
}


def start_as_torchrun_does(job, workers):
    for rank, host in enumerate(job.ranks):
        variables = {
            "RANK": str(rank),
            "WORLD_SIZE": "3",
            "LOCAL_RANK": "0",
            "LOCAL_WORLD_SIZE": "1",
            "MASTER_ADDR": "h1",
            "MASTER_PORT": "29500",
            "TORCHELASTIC_RUN_ID": "fault_injection",
            "HOROVOD_GLOO_TIMEOUT_SECONDS": str(SILENCE_LIMIT),
        }
        job.start(host, workers, variables)
    job.await_notes("ready")


@pytest.mark.parametrize("victim", CAUSES)
@pytest.mark.parametrize("fault", ["stopped", "host vanished"])
def test_the_others_name_a_silent_rank_and_end(fault, victim):
    with Job("h1:1,h2:1,h3:1") as job:
        start_as_torchrun_does(job, static_worker("loop"))
        FAULTS[fault].inject(job, job.worker(victim))
        others = [rank for rank in range(3) if rank != victim]
        for rank in others:
            job.await_clean(job.ranks[rank])
        check_errors(job, others, CAUSES[victim])


def test_the_whole_job_may_be_suspended_and_resumed():
    with Job("h1:1,h2:1,h3:1") as job:
        start_as_torchrun_does(job, static_worker("loop"))
        suspend(job, "every process")
        job.tell_to_finish()
        assert job.await_end() == 0
        assert len(job.notes("done")) == 3
        assert job.log() == []
