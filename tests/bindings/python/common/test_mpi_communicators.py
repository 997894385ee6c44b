"""Jobs and process sets made of mpi4py's communicators, under Open MPI's own launcher."""

import ast
import textwrap

from mpi_libraries import mpi_variables
from own_job import python, run_command, run_without_launcher

PRELUDE = """
from mpi4py import MPI
world = MPI.COMM_WORLD
def refusal(**arguments):
    try:
        init(**arguments)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
"""


def results_on_four_ranks(source):
    """What each rank has left in `result`."""
    program = PRELUDE + textwrap.dedent(source)
    program += "results = world.gather(result)\nif world.rank == 0: print(results)"
    mpirun = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-np", "4"]
    variables = {"OMPI_MCA_btl": "self,vader", **mpi_variables("Open MPI")}
    finished = run_command([*mpirun, *python(program)], **variables)
    assert finished.returncode == 0, finished.stderr
    return ast.literal_eval(finished.stdout)


def test_a_split_communicator_registers_all_its_parts():
    results = results_on_four_ranks("""
        half = ProcessSet(world.Split(world.rank % 2, -world.rank))
        some = ProcessSet(world.Split(0 if world.rank else MPI.UNDEFINED))
        for sets in [[ProcessSet([0]), half, some]] * 2:
            init(comm=world, process_sets=sets)
        heard = broadcast_object(rank(), half.ranks[1], process_set=half)
        result = list_process_sets(), half.process_set_id, heard, some.process_set_id
    """)
    sets = {0: [0, 1, 2, 3], 1: [0], 2: [0, 2], 3: [1, 3], 4: [1, 2, 3]}
    assert results == [(sets, 2, 2, None), (sets, 3, 3, 4), (sets, 2, 2, 4), (sets, 3, 3, 4)]


def test_a_communicator_is_the_job_and_its_sets_go_by_its_ranks():
    results = results_on_four_ranks("""
        half = world.Split(world.rank % 2, -world.rank)
        alone = ProcessSet(MPI.COMM_SELF)
        init(comm=half, process_sets=[alone])
        result = allgather_object(world.rank), alone.ranks
    """)
    assert results == [([2, 0], [1]), ([3, 1], [1]), ([2, 0], [0]), ([3, 1], [0])]


def test_misuse_is_refused_on_every_rank_and_init_can_be_tried_again():
    results = results_on_four_ranks("""
        half = world.Split(world.rank % 2)
        result = [
            refusal(process_sets=[ProcessSet(half)]),
            refusal(comm=world, process_sets=[ProcessSet(world.Dup())]),
            refusal(comm=world, process_sets=[ProcessSet(half), ProcessSet([0, 2])]),
            refusal(comm=world, process_sets=[ProcessSet(half)] * (world.rank % 2)),
            refusal(comm=MPI.COMM_NULL),
        ]
        init(comm=world)
        result.append(refusal(comm=world, process_sets=[ProcessSet(half)]))
        try:
            add_process_set(ProcessSet(half))
        except NotImplementedError as error:
            result.append(f"NotImplementedError: {error}")
    """)
    expected = [
        ("NotImplementedError", "comm="),
        ("ValueError", "is a duplicate"),
        ("ValueError", "is a duplicate"),
        ("ValueError", "initialization failed"),
        ("ValueError", "intracommunicator"),
        ("ValueError", "add_process_set"),
        ("NotImplementedError", "pass its ranks"),
    ]
    for refusals in results:
        assert [each.split(":")[0] for each in refusals] == [kind for kind, _ in expected]
        assert all(words in each for each, (_, words) in zip(refusals, expected)), refusals


def test_any_other_comm_is_refused():
    result = run_without_launcher("init(comm='world')")
    assert result.stderr.splitlines()[-1].startswith("ValueError: comm must be a list of ranks")
