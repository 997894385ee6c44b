"""--mpi and --jsrun against stand-ins that record their arguments. tests/cluster has real MPIs."""

import json
import shlex
import sys

import pytest
from launcher_harness import run

STAND_IN = """\
#!{python} -S
import json, os, sys
if sys.argv[1:] == ["--version"]:
    sys.exit(print({version!r}))
ranks = open(sys.argv[2]).read() if sys.argv[1] == "--erf_input" else ""
print(json.dumps([sys.argv[1:], dict(os.environ), ranks]))
sys.exit(5)
"""
OPEN_MPI = "mpirun (Open MPI) 4.1.4"
INTEL = "Intel(R) MPI Library for Linux* OS, Version 2021.6"
LSF = {"LSB_JOBID": "1", "LSB_MCPU_HOSTS": "batch 1 a 4 b 4", "CSM_ALLOCATION_ID": "2"}


@pytest.fixture
def launch(tmp_path):
    def launch_with(version, line, **variables):
        for name in ("mpirun", "jsrun"):
            (tmp_path / name).write_text(STAND_IN.format(python=sys.executable, version=version))
            (tmp_path / name).chmod(0o755)
        return run(*shlex.split(line), env={"PATH": str(tmp_path), **variables}, cwd=tmp_path)

    return launch_with


def recorded(result):
    assert result.returncode == 5, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        (
            OPEN_MPI,
            "--allow-run-as-root --tag-output -np 3 -H a:2,b:1 --bind-to none --map-by slot "
            "--mca pml ob1 --mca btl ^openib --mca plm_rsh_args '-p 22 -i key' "
            "-x HOROVOD_LIBRARY -x NCCL_IB_DISABLE -x PATH -x PYTHONUNBUFFERED",
        ),
        (
            "mpirun (IBM Spectrum MPI) 10.3",
            "--allow-run-as-root --tag-output -np 3 -H a:2,b:1 --bind-to socket --map-by socket "
            "--rank-by core -tcp --mca plm_rsh_args '-p 22 -i key' "
            "-x HOROVOD_LIBRARY -x NCCL_IB_DISABLE -x PATH -x PYTHONUNBUFFERED",
        ),
        ("HYDRA build details:", "-l -np 3 -hosts a:2,b:1 -launcher ssh -bind-to none"),
        (INTEL, "-l -np 3 -ppn 2 -hosts a,b -bootstrap=ssh -bootstrap-exec-args '-p 22 -i key'"),
    ],
)
def test_each_mpirun_gets_its_own_command_line(launch, version, expected):
    line = "--mpi -np 3 -H a:2,b:2 -p 22 -i key --tcp --mpi-args=\"-q 'r s'\" train '$x; *'"
    arguments, _, _ = recorded(launch(version, line))
    assert arguments == [*shlex.split(expected), "-q", "r s", "train", "$x; *"]


def test_only_open_mpi_can_give_the_input_to_another_rank(launch):
    arguments, _, _ = recorded(launch(OPEN_MPI, "--mpi -np 2 --stdin 1 train"))
    assert arguments[arguments.index("--stdin") + 1] == "1"
    assert b"--stdin needs Open MPI" in launch(INTEL, "--mpi -np 2 --stdin 1 train").stderr
    assert b"--stdin does not go with" in launch("", "--jsrun -np 2 --stdin 1 train", **LSF).stderr


@pytest.mark.parametrize("version", [OPEN_MPI, INTEL])
def test_variables_travel_by_name_and_stale_ones_not_at_all(launch, version):
    stale = {"HOROVOD_RANK": "3", "HOROVOD_SECRET": "old", "HOROVOD_GLOO_RENDEZVOUS_ADDR": "old"}
    stale.update(RANK="1", WORLD_SIZE="2")
    result = launch(version, "--mpi -np 1 LR=hush-1 train", TOKEN="hush-2", **stale)
    arguments, variables, _ = recorded(result)
    assert "hush" not in str(arguments)
    assert (variables["LR"], variables["TOKEN"]) == ("hush-1", "hush-2")
    assert not stale.keys() & variables.keys()


def test_the_users_parameters_and_binding_replace_ours(launch):
    line = "--mpi -np 1 --mpi-args='-mca pml ucx' --binding-args='-bind-to l3cache' train"
    arguments, _, _ = recorded(launch(OPEN_MPI, line, OMPI_MCA_btl="self"))
    assert {"ucx", "l3cache"} <= set(arguments)
    assert not {"ob1", "none", "^openib"} & set(arguments)


def test_a_dry_run_prints_what_would_run(launch):
    line = "--mpi -np 2 train \"it's\" '' 'a b'"
    shown = launch(OPEN_MPI, f"--dry-run {line}").stdout.decode()
    assert shlex.split(shown) == ["mpirun", *recorded(launch(OPEN_MPI, line))[0]]


@pytest.mark.parametrize(
    ("version", "line", "cause"),
    [
        ("Some MPI", "train", "does not find an installed MPI: mpirun --version says 'Some MPI'"),
        (OPEN_MPI, "train : other", "':' in the command"),
        (OPEN_MPI, "-- -train", "for an option"),
        (OPEN_MPI, "--mpi-args='$(true)' train", "cannot split --mpi-args"),
        (OPEN_MPI, "-i 'my key' train", "IdentityFile"),
        (OPEN_MPI, "-H u@a,v@b:2 train", "as one user"),
        (INTEL, "-H a:1,b:2 train", "the same slots on every host"),
    ],
)
def test_what_mpirun_cannot_do_is_refused(launch, version, line, cause):
    result = launch(version, f"--mpi -np 3 {line}")
    assert result.returncode in (1, 2)
    assert cause in result.stderr.decode()


def test_a_missing_mpirun_is_named(tmp_path):
    result = run("--mpi", "-np", "1", "true", env={"PATH": str(tmp_path)})
    assert result.returncode == 1
    assert b"'mpirun': command not found" in result.stderr


def test_jsrun_gets_a_rank_file_that_splits_the_cores(launch):
    result = launch("", "--jsrun --mpi-args=-gpu train", CUDA_VISIBLE_DEVICES="0,1", **LSF)
    arguments, _, rank_file = recorded(result)
    assert arguments[2:] == ["--smpiargs", "-gpu", "train"]
    ranks = [line for line in rank_file.splitlines() if line.startswith("rank")]
    half = int(ranks[0].split("-")[1].split("}")[0]) + 1  # It depends on this machine's SMT.
    assert half % 2 == 0
    assert ranks == [
        f"rank: {rank}: {{ hostname: {host}; cpu: {{{first}-{first + half - 1}}}; gpu: *; mem: * }}"
        for rank, (host, first) in enumerate([("a", 0), ("a", half), ("b", 0), ("b", half)])
    ]


def test_binding_arguments_replace_jsruns_rank_file(launch):
    arguments, _, _ = recorded(launch("", "--jsrun --binding-args='-n 2' train", **LSF))
    assert arguments == ["-n", "2", "train"]
