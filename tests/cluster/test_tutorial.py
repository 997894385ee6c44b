"""Each step of docs/tutorial.md prints what the page shows."""

import re

import pytest
from doc_snippets import snippets

PAGE = "tutorial.md"
ONE_PROCESS, TWO_RANKS, TWO_HOSTS, SLURM_JOB = snippets(PAGE, "console")


def normalized(output):
    """Removes what may vary: the job's number, and the order of different ranks' lines."""
    lines = re.sub(r"batch job \d+", "batch job N", output).splitlines()
    return sorted(lines, key=lambda line: re.findall(r"^\[\d+\]", line))


def replay(host, transcript):
    """Saves the page's files on `host`, and runs the lines that begin with a prompt."""
    single, train = snippets(PAGE, "python")
    (job,) = snippets(PAGE, "bash")
    for name, text in {"single.py": single, "train.py": train, "job.sh": job}.items():
        host.write(name, text)
    assert transcript.startswith("$ ")
    for step in re.split(r"^\$ ", transcript, flags=re.MULTILINE)[1:]:
        command, _, shown = step.partition("\n")
        printed = host.check("bash", "-c", f"{command} 2>&1")
        assert normalized(printed) == normalized(shown), command


@pytest.mark.parametrize(
    "transcript", [ONE_PROCESS, TWO_RANKS, TWO_HOSTS], ids=["one process", "two ranks", "two hosts"]
)
def test_a_step_prints_what_is_shown(two_hosts, transcript):
    replay(two_hosts[0], transcript)


def test_the_slurm_job_logs_what_is_shown(slurm_nodes):
    replay(slurm_nodes[0], SLURM_JOB)
