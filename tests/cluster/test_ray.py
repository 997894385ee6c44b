"""horovod.ray on real Ray. The tests of one node come first, since a node takes long to leave."""

import contextlib
import functools
import io
import os
import queue
import re
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import cloudpickle
import pytest
import ray
from doc_snippets import snippets
from lab.host import CHECKOUT, wait_until
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)
from ray_cluster import (
    CLIENT_ADDRESS,
    GPUS,
    HEAD,
    HOST_NAME,
    SECOND,
    VARIABLES,
    RayCluster,
    leftovers,
)

from horovod.common.exceptions import HorovodInternalError
from horovod.ray import (
    BaseHorovodWorker,
    ElasticRayExecutor,
    RayExecutor,
    elastic,
    elastic_v2,
    ray_logger,
)
from horovod.ray.coordinator import CoordinatorClient
from horovod.ray.runner import Coordinator
from horovod.ray.utils import detect_nics, nics_to_env_var
from horovod.runner import RankError

SLOW_SECONDS = 500  # Starting many interpreters takes long on a busy machine.
EXAMPLES = str(CHECKOUT / "examples")


@pytest.fixture(scope="module")
def cluster():
    with RayCluster() as cluster:
        yield cluster


def sized(cluster, count):
    cluster.resize(count)
    yield cluster.driver
    cluster.await_idle()


@pytest.fixture
def on_one_node(cluster):
    yield from sized(cluster, 1)


@pytest.fixture
def on_two_nodes(cluster):
    yield from sized(cluster, 2)


@contextlib.contextmanager
def started(*start_arguments, settings=None, variables=None, **arguments):
    executor = RayExecutor(settings or RayExecutor.create_settings(), **arguments)
    executor.start(*start_arguments, extra_env_vars=variables)
    try:
        yield executor
    finally:
        executor.shutdown()


@contextlib.contextmanager
def started_as_by_ray_train(addresses, nics=None):
    """Actors on the nodes with these addresses, by rank. Ray Train itself needs more packages."""
    settings, nodes = SimpleNamespace(nics=nics, timeout_s=SLOW_SECONDS), node_ids()
    actors, coordinator = [], Coordinator(settings)
    try:
        for rank, address in enumerate(addresses):
            strategy = NodeAffinitySchedulingStrategy(nodes[address], soft=False)
            actors.append(ray.remote(scheduling_strategy=strategy)(BaseHorovodWorker).remote())
            coordinator.register(HOST_NAME, nodes[address], rank)
        for rank, variables in coordinator.finalize_registration().items():
            ray.get(actors[rank].update_env_vars.remote(variables))
        assert coordinator.hostnames == [HOST_NAME] * len(set(addresses))
        shared = coordinator.establish_rendezvous()
        assert len(shared["HOROVOD_SECRET"]) >= 32
        shared.update(nics_to_env_var(detect_nics(settings, coordinator.hostnames)))
        ray.get([each.update_env_vars.remote(shared) for each in actors])
        yield lambda function: [each.execute.remote(lambda _: function()) for each in actors]
    finally:
        for each in actors:
            ray.kill(each)
        del coordinator  # This ends its job.


def listing(find):
    """The arguments for an elastic job on the hosts that `find()` returns."""
    settings = RayExecutor.create_settings()
    settings.discovery = SimpleNamespace(find_available_hosts_and_slots=find)
    return {"settings": settings, "override_discovery": False}


def join():
    from horovod.common import exports as hvd

    hvd.init()
    return hvd


def gather(value):
    from horovod.common.objects import allgather_object

    return allgather_object(value)


def layout():
    hvd = join()
    return hvd.local_rank(), hvd.cross_size(), gather(hvd.rank())


def gpus():
    return os.environ["CUDA_VISIBLE_DEVICES"].split(","), ray.get_gpu_ids()


def node_ids():
    return {node["NodeManagerAddress"]: node["NodeID"] for node in ray.nodes() if node["Alive"]}


def is_first_time(name):
    with contextlib.suppress(FileExistsError):
        Path.home().joinpath(name).touch(exist_ok=False)
        return True
    return False


def take_steps(is_last):
    """An elastic worker. It commits after each step, until `is_last(hvd, step)` on any rank."""
    from horovod.common import elastic, life_cycle, objects

    hvd = join()
    state = elastic.ObjectState(objects.broadcast_object, hvd.rank, step=0, sizes=[])

    def train(state):
        while True:
            is_over = any(gather(is_last(hvd, state.step)))
            if state.sizes[-1:] != [hvd.size()]:
                state.sizes = [*state.sizes, hvd.size()]
            if is_over:
                return
            state.step += 1
            state.commit()
            time.sleep(0.02)

    elastic.run_fn(train, life_cycle.rejoin)(state)
    return state.step, state.sizes


def run_example(name, *arguments, on_report=lambda line: None):
    sys.path.append(EXAMPLES)
    sys.argv[1:] = arguments
    example, lines = __import__(name), []
    example.report = lambda line: (lines.append(line), on_report(line))
    example.main()
    return "\n".join(lines)


def accuracy(output):
    return float(re.search(r"held-out images: ([\d.]+)%", output)[1])


class Counter:
    def __init__(self, start, step):
        self.value, self.step = start, step * (join().rank() + 1)

    def advance(self):
        self.value += self.step
        return self.value


def test_the_workers_of_one_node_form_one_host_and_keep_their_objects(on_one_node):
    with started(Counter, [100], {"step": 10}, num_workers=2) as executor:
        assert executor.run(layout) == [(0, 1, [0, 1]), (1, 1, [0, 1])]
        assert executor.execute(Counter.advance) == [110, 120]
        assert executor.execute_single(Counter.advance) == 120
        assert executor.execute(Counter.advance) == [130, 140]
        references = executor.run_remote(lambda a, b: a * join().rank() + b, [10], {"b": 1})
        assert ray.get(references) == [1, 11]

        heard = []
        assert executor.run(ray_logger.log, [{"loss": 1}], callbacks=[heard.append]) == [None] * 2
        assert heard == []

        with pytest.raises(KeyError, match="no such digit"):
            executor.run(lambda: {}["no such digit"])
        executor.run(lambda: join().shutdown())
        assert executor.run(layout)[1] == (1, 1, [0, 1])
        with pytest.raises(RuntimeError, match="started already"):
            executor.start()
    with pytest.raises(RuntimeError, match=r"call start\(\) first"):
        executor.run(layout)
    executor.shutdown()


def test_workers_have_horovodruns_variables_the_callers_and_the_jobs_gpus(on_one_node):
    settings = RayExecutor.create_settings(nics={"eth0"})
    given = {"GIVEN": "it's $HOME \u00e9", "NUMBER": 7}
    with started(settings=settings, variables=given, num_workers=2, use_gpu=True) as executor:
        environments = executor.run(lambda: dict(os.environ))
        visible, own = zip(*executor.run(gpus))
    for rank, variables in enumerate(environments):
        expected = {
            "GIVEN": given["GIVEN"],
            "NUMBER": "7",
            "RANK": str(rank),
            "HOROVOD_RANK": str(rank),
            "HOROVOD_LOCAL_RANK": str(rank),
            "HOROVOD_SIZE": "2",
            "HOROVOD_HOSTNAME": node_ids()[HEAD],
            "HOROVOD_CONTROLLER": "gloo",
            "HOROVOD_GLOO_IFACE": "eth0",
            "NCCL_SOCKET_IFNAME": "eth0",
        }
        assert {name: variables.get(name) for name in expected} == expected
    assert list(visible) == [own[0] + own[1]] * 2
    assert len(set(visible[0]) & set(GPUS)) == 2


def test_a_dead_worker_fails_its_peers_even_in_init_and_leaves_their_objects(on_one_node):
    def work():
        if os.environ["HOROVOD_RANK"] == "1":
            os.kill(os.getpid(), signal.SIGKILL)
        join()

    with started(dict, [], {"model": 1}, num_workers=2) as executor:
        survivor, victim = executor.run_remote(work)
        with pytest.raises(ray.exceptions.RayActorError):
            ray.get(victim)
        with pytest.raises(HorovodInternalError, match="rank 1"):
            ray.get(survivor)
        assert executor.execute_single(dict.copy) == {"model": 1}


def test_an_exception_is_raised_while_the_other_ranks_wait(on_one_node):
    def work():
        if join().rank() == 1:
            raise KeyError("no such digit")
        gather(None)

    with started(num_workers=2) as executor, pytest.raises(KeyError, match="no such digit"):
        executor.run(work)


def test_a_dead_worker_of_ray_train_is_named_to_its_peer(on_one_node):
    def work():
        if join().rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        gather(None)

    with started_as_by_ray_train([HEAD, HEAD]) as submit:
        survivor, victim = submit(work)
        with pytest.raises(ray.exceptions.RayActorError):
            ray.get(victim)
        with pytest.raises(HorovodInternalError, match="rank 1"):
            ray.get(survivor)


def test_ray_trains_coordinator_says_why_it_cannot_start(on_one_node):
    coordinator = Coordinator(SimpleNamespace(nics=None, timeout_s=0.001))
    with pytest.raises(RuntimeError, match="call finalize_registration"):
        coordinator.establish_rendezvous()
    coordinator.register(HOST_NAME, node_ids()[HEAD], 1)
    with pytest.raises(ValueError, match=r"every rank from 0 up, and not only \[1\]"):
        coordinator.finalize_registration()
    coordinator.register(HOST_NAME, node_ids()[HEAD], 0)
    with pytest.raises(TimeoutError, match=f"waiting for the nodes {node_ids()[HEAD]}"):
        coordinator.finalize_registration()


def test_a_failed_start_leaves_nothing(on_one_node):
    impatient = RayExecutor.create_settings(placement_group_timeout_s=0.5)
    with pytest.raises(TimeoutError, match=r"2 x .*another node.* of 2 CPUs .* on 1 node"):
        RayExecutor(impatient, num_hosts=2).start()
    with pytest.raises(TimeoutError, match=r"3 slots.*nodes have 2"):
        RayExecutor(impatient, min_workers=3, elastic_timeout=0.01).start()
    with pytest.raises(ZeroDivisionError):
        RayExecutor(RayExecutor.create_settings(), num_workers=1).start(divmod, [1, 0])


def test_the_current_placement_group_is_used_and_kept(on_one_node):
    def trial():
        # Ray lends out the CPU of a task while it waits, so the group has room for two workers.
        with started(num_workers=2) as executor:
            used = executor.run(lambda: ray.util.get_current_placement_group().id)
        impatient = RayExecutor.create_settings(placement_group_timeout_s=0.5)
        with pytest.raises(TimeoutError, match="current placement group has"):
            RayExecutor(impatient, num_workers=3).start()
        with pytest.raises(TimeoutError, match="CPUs"):
            RayExecutor(impatient, num_workers=1, use_current_placement_group=False).start()
        return used

    group = ray.util.placement_group([{"CPU": 1}] * 2)
    try:
        strategy = PlacementGroupSchedulingStrategy(group, 0)
        assert ray.get(ray.remote(scheduling_strategy=strategy)(trial).remote()) == [group.id] * 2
        assert ray.util.placement_group_table(group)["state"] == "CREATED"
    finally:
        ray.util.remove_placement_group(group)


def test_the_base_worker_serves_as_an_actor(on_one_node):
    worker = ray.remote(num_gpus=1)(BaseHorovodWorker).remote(world_rank=2, world_size=3)
    worker.update_env_vars.remote({"NUMBER": 7})
    worker.start_executable.remote(queue.Queue, [5])
    variables = ray.get(worker.env_vars.remote())
    assert [variables[name] for name in ("HOROVOD_RANK", "HOROVOD_SIZE", "NUMBER")] == list("237")
    assert ray.get(worker.node_id.remote()) == variables["HOROVOD_HOSTNAME"] == node_ids()[HEAD]
    assert ray.get(worker.hostname.remote()) == HOST_NAME
    assert ray.get(worker.get_gpu_ids.remote()) in [[each] for each in GPUS]
    assert ray.get(worker.execute.remote(lambda executable: executable.maxsize)) == 5
    worker.set_queue.remote(SimpleNamespace(put=lambda entry: os.environ.update(**entry)))
    worker.execute.remote(lambda _: ray_logger.log({"LOGGED": "yes"}))
    assert ray.get(worker.env_vars.remote())["LOGGED"] == "yes"
    ray.kill(worker)


def test_a_key_is_written_only_where_there_is_none(on_one_node):
    for key in ("first", "second"):
        settings = RayExecutor.create_settings(ssh_identity_file="identity", ssh_str=key)
    assert Path("identity").read_text() == "first"
    assert Path("identity").stat().st_mode & 0o777 == 0o600
    assert "second" not in repr(settings)
    assert (settings.timeout_s, settings.placement_group_timeout_s) == (30, 100)


def test_a_bad_argument_is_named(on_one_node):
    settings = RayExecutor.create_settings()
    new = functools.partial(RayExecutor, settings)
    old = functools.partial(ElasticRayExecutor, ElasticRayExecutor.create_settings())
    for make, arguments, complaint in [
        (new, {}, "exactly one of"),
        (new, {"num_workers": 2, "num_hosts": 1}, "exactly one of"),
        (new, {"num_workers": "2"}, "num_workers must be a whole number"),
        (new, {"num_hosts": 1, "num_workers_per_host": 0}, "num_workers_per_host must be"),
        (new, {"num_workers": 1, "cpus_per_worker": 0}, "cpus_per_worker must be"),
        (new, {"num_workers": 1, "gpus_per_worker": 1}, "gpus_per_worker needs use_gpu"),
        (new, {"num_workers": 1, "use_gpu": True, "gpus_per_worker": 0}, "gpus_per_worker must"),
        (new, {"num_workers": 2, "min_workers": 1}, "not both"),
        (new, {"max_workers": 2}, "max_workers needs min_workers"),
        (new, {"min_workers": 0, "max_workers": 2}, "min_workers must be .* at least 1"),
        (new, {"min_workers": 3, "max_workers": 2}, "max_workers must be .* at least 3"),
        (new, {"min_workers": 1, "reset_limit": -1}, "reset_limit must be"),
        (new, {"min_workers": 1, "cooldown_range": 5}, "cooldown_range must be"),
        (new, {"min_workers": 1, "elastic_timeout": "long"}, "elastic_timeout must be"),
        (new(num_workers=1).start, {"extra_env_vars": {"A=B": 1}}, "extra_env_vars has"),
        (new(min_workers=1, override_discovery=False).start, {}, r"needs a settings\.discovery"),
        (RayExecutor(min_workers=1, **listing(lambda: [HEAD])).start, {}, "{host: slots}"),
        (RayExecutor.create_settings, {"timeout_s": -1}, "timeout_s must be"),
        (RayExecutor.create_settings, {"ssh_str": "key"}, "needs an ssh_identity_file"),
        (old, {"gpus_per_slot": 1}, "gpus_per_slot needs use_gpu"),
        (old, {"env_vars": ["A"]}, "env_vars must be a dict"),
        (lambda: elastic.TestDiscovery(2, 1, 60), {}, "max_hosts must be"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            make(**arguments)
    with pytest.raises(TypeError, match="create_settings"):
        RayExecutor(2)
    with started(min_workers=1, cooldown_range=(9, 3)) as executor:
        with pytest.raises(TypeError, match="fn must be callable"):
            executor.run(None)
        for method in (executor.run_remote, executor.execute_single):
            with pytest.raises(NotImplementedError, match=method.__name__):
                method(print)
        with pytest.raises(ValueError, match="cooldown"):
            executor.run(print)


def test_an_elastic_execute_gives_results_and_its_callbacks_get_every_entry(on_one_node):
    def work(counter):
        for number in range(20):
            ray_logger.log({"rank": join().rank(), "number": number})
        return counter.advance(), os.environ["GIVEN"], ray.get(shared)

    shared, first, second = ray.put("in Ray's store"), [], []
    with started(Counter, [100, 10], variables={"GIVEN": 1}, min_workers=2) as executor:
        results = executor.execute(work, callbacks=[first.append, second.append])
    assert results == [(value, "1", "in Ray's store") for value in (110, 120)]
    assert first == second
    for rank in range(2):
        assert [entry["number"] for entry in first if entry["rank"] == rank] == list(range(20))


def test_an_elastic_failure_has_the_workers_exception(on_one_node):
    def fail(hvd, step):
        if step == 2:
            raise KeyError("no such digit")

    failure = pytest.raises(RuntimeError, match="no such digit")
    with started(min_workers=1, max_workers=1) as executor, failure as caught:
        executor.run(take_steps, [fail])
    assert isinstance(caught.value.__cause__, KeyError)
    assert caught.value.rank == 0


def test_a_frozen_worker_is_replaced_and_its_successor_has_a_gpu_of_its_own(on_one_node):
    def freeze(hvd, step):
        if step == 2 and hvd.rank() == 1 and is_first_time("frozen"):
            os.kill(os.getpid(), signal.SIGSTOP)
        return step == 4

    def work():
        return take_steps(freeze), join().local_rank(), *gpus()

    variables = {"HOROVOD_GLOO_TIMEOUT_SECONDS": 5}
    with started(variables=variables, min_workers=2, use_gpu=True) as executor:
        results = executor.run(work)
    assert Path("frozen").exists()
    for progress, local_rank, visible, own in results:
        assert progress == (4, [2])
        assert len(set(visible)) == 2
        assert [visible[local_rank]] == own
    assert results[0][3] != results[1][3]


@pytest.mark.slow
def test_a_replacement_that_is_placed_late_joins_the_survivor(on_one_node):
    patience, other_work = 10, []

    def queue_other_work(_):
        other_work.append(ray.remote(lambda: time.sleep(patience + 5)).remote())

    def die_once(hvd, step):
        if step == 2 and hvd.local_rank() == 0 and is_first_time("made way"):
            ray_logger.log({})
            time.sleep(3)  # So that the other work is ahead in Ray's queue.
            os._exit(1)
        return step > 2 and hvd.size() == 2

    settings = RayExecutor.create_settings(placement_group_timeout_s=patience)
    with started(settings=settings, min_workers=1) as executor:
        results = executor.run(take_steps, args=[die_once], callbacks=[queue_other_work])
    assert [sizes for _, sizes in results] == [[2, 1, 2]] * 2


def test_the_reset_limit_ends_a_job_of_the_older_interface(on_one_node):
    def die(hvd, step):
        if step == 2 and hvd.rank() == 1:
            os._exit(int(os.environ["STATUS"]))

    with pytest.warns(DeprecationWarning, match="min_num_proc"):
        settings = ElasticRayExecutor.create_settings(min_np=1, reset_limit=0, verbose=2)
    executor = ElasticRayExecutor(settings, env_vars={"STATUS": 3})
    executor.start()
    with pytest.raises(RankError, match="exceeded limit 0 on resets"):
        executor.run(lambda: take_steps(die))


def test_two_nodes_of_one_name_are_two_hosts_and_train_the_example(on_two_nodes):
    with started(num_hosts=2) as executor:
        assert executor.run(layout) == [(0, 2, [0, 1])] * 2
        assert executor.run(lambda: os.uname().nodename) == [HOST_NAME] * 2
        assert set(executor.run(os.getenv, ["HOROVOD_HOSTNAME"])) == set(node_ids().values())
        output = executor.run(run_example, ["pytorch_mnist", "--epochs", "2"])[0]
    assert "with 2 rank(s)" in output
    assert accuracy(output) > 90


def test_horovodrun_never_runs_on_a_node_that_the_job_could_do_without(on_two_nodes):
    coordinators = [CoordinatorClient() for _ in range(8)]
    try:
        places = [
            each.actor.__ray_call__.remote(lambda _: ray.get_runtime_context().get_node_id())
            for each in coordinators
        ]
        assert set(ray.get(places)) == {node_ids()[HEAD]}
    finally:
        for each in coordinators:
            each.close()


def test_workers_that_fill_more_than_a_node_are_ranked_by_node(on_two_nodes):
    with started(num_workers=3) as executor:
        local_ranks = [each[0] for each in executor.run(layout)]
    assert local_ranks in ([0, 1, 0], [0, 0, 1])


def test_the_workers_of_ray_train_keep_ranks_that_alternate_between_nodes(on_two_nodes):
    with started_as_by_ray_train([SECOND, HEAD, SECOND], nics={"eth0"}) as submit:
        assert ray.get(submit(lambda: (join().rank(), os.environ["RANK"]))) == [
            (rank, str(rank)) for rank in range(3)
        ]
        everybody = [0, 1, 2]
        assert ray.get(submit(layout)) == [(0, 2, everybody), (0, 2, everybody), (1, 1, everybody)]
        assert ray.get(submit(lambda: os.environ["NCCL_SOCKET_IFNAME"])) == ["eth0"] * 3


def test_the_elastic_example_outlives_a_killed_worker(on_two_nodes):
    def die(line):
        if line == "Epoch 1/3" and join().rank() == 1 and is_first_time("killed"):
            os.kill(os.getpid(), signal.SIGKILL)

    def train():
        return run_example("pytorch_mnist_elastic", "--epochs", "3", on_report=die)

    executor = ElasticRayExecutor(ElasticRayExecutor.create_settings(2), cpus_per_slot=2)
    executor.start()
    output, _ = executor.run(train)
    assert Path("killed").exists()
    assert output.count("Training with 2 rank(s)") == 2
    assert accuracy(output) > 90


def test_an_elastic_job_does_without_the_slots_that_other_work_has(on_two_nodes):
    group = ray.util.placement_group([{"CPU": 2}, {"CPU": 1}])
    try:
        ray.get(group.ready())
        settings = RayExecutor.create_settings(placement_group_timeout_s=10)
        with started(settings=settings, min_workers=1, use_gpu=True) as executor:
            ((place, (visible, own)),) = executor.run(lambda: (layout(), gpus()))
    finally:
        ray.util.remove_placement_group(group)
    assert place == (0, 1, [0])
    assert visible == own


def test_discovery_counts_slots_by_cpus_and_gpus(on_two_nodes):
    for discovery, slots in [
        (elastic_v2.RayHostDiscovery(), 2),
        (elastic_v2.RayHostDiscovery(cpus_per_worker=0.1), 20),
        (elastic_v2.RayHostDiscovery(use_gpu=True, gpus_per_worker=2), 1),
        (elastic.RayHostDiscovery(use_gpu=True, cpus_per_slot=0.5, gpus_per_slot=1), 3),
    ]:
        assert discovery.find_available_hosts_and_slots() == {HEAD: slots, SECOND: slots}
    assert elastic.RayHostDiscovery(cpus_per_slot=3).find_available_hosts_and_slots() == {}


def test_the_test_discovery_changes_its_hosts_within_its_bounds(on_two_nodes):
    def counts(discovery):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            found = [len(discovery.find_available_hosts_and_slots()) for _ in range(4)]
        return found, len(output.getvalue().splitlines())

    assert counts(elastic.TestDiscovery(1, 5, 0, cpus_per_slot=2)) == ([2, 1, 2, 1], 3)
    assert counts(elastic_v2.TestDiscovery(1, 2, 3600, cpus_per_worker=2)) == ([2] * 4, 0)
    assert counts(elastic_v2.TestDiscovery(1, 1, 0, verbose=False)) == ([1] * 4, 0)


def test_an_elastic_job_follows_the_callers_discovery(on_two_nodes):
    hosts = {HEAD: 1, "no such node": 4}

    def change_hosts(entry):
        if entry["size"] == 2:
            hosts.pop(HEAD, None)
        elif HEAD in hosts:
            hosts[node_ids()[SECOND]] = 1

    def is_last(hvd, step):
        ray_logger.log({"size": hvd.size()})
        return hvd.size() == 1 and os.environ["HOROVOD_HOSTNAME"] == node_ids()[SECOND]

    with started(min_workers=1, **listing(hosts.copy)) as executor:
        ((_, sizes),) = executor.run(take_steps, [is_last], callbacks=[change_hosts])
    assert sizes == [1, 2, 1]


def test_an_ungraceful_test_discovery_kills_the_workers_of_the_host_that_it_removes(on_two_nodes):
    class AfterTheFirstEntry(elastic_v2.TestDiscovery):
        def find_available_hosts_and_slots(self):
            while entries and not self.crashed_hosts:
                super().find_available_hosts_and_slots()
            return {name: 1 for name in (HEAD, SECOND) if name not in self.crashed_hosts}

    def work():
        join()
        ray_logger.log({})
        try:
            while True:  # With no commit, at which a worker could leave in peace.
                gather(time.sleep(0.05))
        except HorovodInternalError:
            join().shutdown()
            return take_steps(lambda hvd, step: step == 1)

    entries, settings = [], RayExecutor.create_settings()
    settings.discovery = AfterTheFirstEntry(1, 2, 0, _graceful=False)
    with started(settings=settings, min_workers=1, override_discovery=False) as executor:
        assert executor.run(work, callbacks=[entries.append]) == [(1, [1])]


def test_the_manuals_snippets_run_through_ray_client(cluster):
    cluster.resize(2)
    script = "\n".join(
        [*snippets("guides/ray.md", "python"), "assert ray.util.client.ray.is_connected()"]
    )
    variables = {**VARIABLES, "RAY_ADDRESS": CLIENT_ADDRESS}
    with cluster.hosts[1].started("python", "-c", script, variables=variables) as client:
        output, errors = (each.decode() for each in client.communicate(timeout=SLOW_SECONDS))
    assert client.returncode == 0, errors
    for expected in re.findall(r"^print\(.*\)  # (.*)$", script, re.MULTILINE):
        assert expected in output.splitlines()
    assert "{'step': 4}" in output
    cluster.await_idle()


def test_a_killed_driver_leaves_nothing(cluster):
    cluster.resize(2)
    host = cluster.hosts[0]
    script = """
import pathlib, time
from horovod.ray import RayExecutor
executor = RayExecutor(RayExecutor.create_settings(), min_workers=2, cpus_per_worker=2)
executor.start()
executor.run(lambda: (pathlib.Path("running").touch(), time.sleep(600)))
"""
    with host.started("python", "-c", script, variables=VARIABLES):
        wait_until(host.path("running").exists, "a worker")
        titles = " ".join(" ".join(each.arguments) for each in leftovers(host))
        assert all(mark in titles for mark in ("::Coordinator", "::AgentHost", "horovodrun"))
    cluster.await_idle()


def test_an_elastic_job_outlives_a_node(cluster):
    def is_last(hvd, step):
        if step == 2:
            Path.home().joinpath("both at work").touch()
        return hvd.size() == 1

    def drive():
        with started(min_workers=1, cpus_per_worker=2) as executor:
            return executor.run(take_steps, [is_last])

    cluster.resize(2)
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    with ThreadPoolExecutor(1) as pool:
        results = pool.submit(cluster.driver.call, drive)
        wait_until(cluster.hosts[0].path("both at work").exists, "the first steps")
        cluster.kill_second_node()
        ((step, sizes),) = results.result()
    assert step >= 2
    assert sizes == [2, 1]
    wait_until(lambda: not leftovers(cluster.hosts[0]), "the job's processes to end")
