"""Trials and tasks on a real Ray cluster that grows from no workers to two nodes. The tests run in this order."""

import contextlib
import functools
import json
import os
import signal
import sys
import time
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import psutil
import pytest
import ray
from ray._private.authentication_test_utils import reset_auth_token_state
from ray.util import placement_group_table
from ray.util.state import list_tasks

from histotune.core.errors import HistotuneError, InputError
from histotune.data.tiles import Tiles
from histotune.execution import executor as executor_module
from histotune.execution import failures
from histotune.execution.executor import JobExecutor
from histotune.execution.ray_private import restrict_to_loopback
from histotune.execution.tasks import check_nodes
from histotune.storage.chunk_cache import ChunkCache
from support.execution import ONE_CPU, FakeJob, FakeStage, describe_worker
from support.loopback import LoopbackCluster, kill_process_tree
from support.waiting import wait_until

ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])

SECRET = "not-a-real-secret-7f3a"


@pytest.fixture(scope="module")
def cluster():
    with LoopbackCluster(dashboard=True) as cluster:
        cluster.start_head()
        variables = {name: value for name, value in cluster.environment.items() if name.startswith("RAY_")}
        with patch.dict(os.environ, variables), restrict_to_loopback():
            reset_auth_token_state()
            yield cluster
        reset_auth_token_state()


@pytest.fixture
def two_nodes(cluster):
    for name in {"a", "b"} - set(cluster.nodes):
        cluster.start_worker(name, cpus=2)
    cluster.wait_for_nodes("a", "b")
    return cluster


@pytest.fixture
def make_executor(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    (tmp_path / "summary.json").write_text("{}")
    with contextlib.ExitStack() as stack:

        def make_executor(run_directory=tmp_path, sources=(), log_message=lambda line: None, heartbeat=lambda: None):
            executor = JobExecutor(str(run_directory), heartbeat, log_message, sources)
            return stack.enter_context(contextlib.closing(executor))

        yield make_executor


def count_placement_groups(state):
    return sum(group["state"] == state for group in placement_group_table().values())


def allocate_unless_cpus(min_cpus):
    if describe_worker()["cpus"] < min_cpus:
        np.empty(2**50, np.uint8)
    return describe_worker()["cpus"]


def wait_for_file(path):
    wait_until(path.exists, str(path))


def test_pending_trials_are_the_demand_and_actors_are_reused_with_their_trials_name(
    cluster, make_executor, monkeypatch
):
    def log_message(line):
        if line.startswith("Waited") and "a" not in cluster.nodes:
            warnings.append(line)
            wait_until(lambda: count_placement_groups("PENDING") == 9, "the demand of all nine trials", 20)
            cluster.start_worker("a", cpus=2)
            cluster.wait_for_nodes("a")

    warnings = []
    monkeypatch.setattr(executor_module, "PENDING_WARNING_SECONDS", 3)
    stage = FakeStage(dict.fromkeys("abcdefghi", functools.partial(time.sleep, 0.5)))
    (executor := make_executor(log_message=log_message)).run_trials(stage)
    assert "a worker with 1 CPU. The cluster has 0 CPUs: no node is that large" in warnings[0]
    assert {first["lr"] for first, _ in stage.workers.values()} == {0.5}
    expected = {(f"trial {name}", first["actor"]) for name, (first, _) in stage.workers.items()}
    wait_until(
        lambda: expected <= {(task.name, task.actor_id) for task in list_tasks(cluster.dashboard_url, limit=1000)},
        "the dashboard to show each actor's trials",
        30,
    )
    assert len({first["pid"] for first, _ in stage.workers.values()}) <= 3
    executor.release_actors()
    wait_until(lambda: count_placement_groups("PENDING") + count_placement_groups("CREATED") == 0, "no demand", 20)


def test_a_sequential_search_keeps_one_actor(two_nodes, make_executor):
    def add_next_trial(stage, record):
        if record.status == "finished" and len(stage.workers) < 5:
            stage.add_trial(str(len(stage.workers)))

    make_executor().run_trials(stage := FakeStage({"0": describe_worker}, add_next_trial))
    assert len(stage.workers) == 5
    assert len({worker["pid"] for workers in stage.workers.values() for worker in workers}) == 1


def test_later_stages_and_jobs_reuse_the_actors_until_they_need_other_resources(two_nodes, make_executor, tmp_path):
    def wait_for_all_workers(directory, worker_count=4):
        directory.mkdir(exist_ok=True)
        (directory / str(os.getpid())).touch()
        wait_until(lambda: len(list(directory.iterdir())) >= worker_count, "all workers", 60)
        return os.getpid()

    def run_stage(name, request=ONE_CPU):
        function = functools.partial(wait_for_all_workers, tmp_path / name, 4 // request.cpus)
        executor.run_trials(stage := FakeStage(dict.fromkeys("abcd", function), request=request))
        return {worker["pid"] for workers in stage.workers.values() for worker in workers}

    executor, two_cpus = make_executor(), replace(ONE_CPU, cpus=2)
    pids = run_stage("first")
    assert run_stage("second") == pids
    jobs = [FakeJob(functools.partial(wait_for_all_workers, tmp_path / "jobs")) for _ in range(6)]
    assert set(executor.run_jobs(jobs, ONE_CPU)) == pids
    assert run_stage("third") == pids
    assert run_stage("larger", two_cpus).isdisjoint(pids)

    jobs = [FakeJob(lambda: 1 / 0), FakeJob()]
    outcomes = dict(executor.iterate_outcomes(jobs, two_cpus))
    assert outcomes[jobs[0]].kind == "error" and outcomes[jobs[1]]["actor"]
    # This job ends an actor's process, and is retried as a task.
    assert executor.run_jobs([FakeJob(lambda: os._exit(1) if describe_worker()["actor"] else 7)], two_cpus) == [7]


def test_a_rung_pauses_and_resumes_trials_without_starting_actors(two_nodes, make_executor):
    def wait_at_rung(stage, record):
        if len(stage.workers[record.id]) == 1:
            stage.paused[record.id] = stage.runnable_trials.pop(record.id)
        if len(stage.paused) == 8:
            stage.runnable_trials |= {trial_id: stage.paused[trial_id] for trial_id in "abh"}
            stage.paused.clear()

    make_executor().run_trials(stage := FakeStage(dict.fromkeys("abcdefgh", describe_worker), wait_at_rung))
    assert [trial_id for trial_id, workers in stage.workers.items() if len(workers) > 1] == list("abh")
    first_pids = {workers[0]["pid"] for workers in stage.workers.values()}
    assert {workers[-1]["pid"] for workers in stage.workers.values()} <= first_pids


@pytest.mark.parametrize("kind", ["trial", "task"])
def test_a_job_out_of_memory_gets_more_resources_or_fails_alone(kind, two_nodes, make_executor):
    functions = {"two": lambda: allocate_unless_cpus(2), "three": lambda: allocate_unless_cpus(3), "bug": lambda: 1 / 0}
    messages = []
    executor = make_executor(log_message=messages.append)
    if kind == "trial":
        # A fake trial has no checkpoint and repeats its first epoch, which would count as progress.
        executor.retry_policy.record_progress = lambda key: None
        executor.run_trials(stage := FakeStage(functions))
        outcomes = stage.failures | {"two": stage.workers["two"][-1]["cpus"]}
    else:
        jobs = {FakeJob(function): name for name, function in functions.items()}
        outcomes = {jobs[job]: outcome for job, outcome in executor.iterate_outcomes(list(jobs), ONE_CPU)}
    assert (outcomes["two"], outcomes["three"].kind, outcomes["bug"].kind) == (2, "memory", "error")
    assert "ZeroDivisionError" in outcomes["bug"].message and "1 / 0" in outcomes["bug"].details
    assert sum("with 2 CPUs. Out of memory" in line for line in messages) == 2


def test_credentials_reach_the_workers_but_no_log_and_an_interruption_leaves_nothing(
    two_nodes, make_executor, monkeypatch
):
    def fill_cache():
        cache = ChunkCache("trunk", 1, 10)
        cache.get_chunk_path(0).write_bytes(b"0")
        time.sleep(600)

    def interrupt_once_cached():
        if not workers and list(two_nodes.directory.glob("*-cache/trunks/trunk/*.chunk")):
            workers.append(psutil.Process(stage.workers["a"][0]["pid"]))
            assert SECRET not in json.dumps([workers[0].cmdline(), ray.get_runtime_context().runtime_env])
            raise KeyboardInterrupt

    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    workers, stage, executor = [], FakeStage({"a": fill_cache}), make_executor(heartbeat=interrupt_once_cached)
    executor.trunk_keys.add("trunk")
    with pytest.raises(KeyboardInterrupt):
        executor.run_trials(stage)
    wait_until(lambda: not workers[0].is_running(), "the worker to end", 10)
    executor.close()
    assert stage.workers["a"][0]["secret"] == SECRET
    assert not list(two_nodes.directory.glob("*-cache/trunks/trunk"))
    files = [file for file in two_nodes.directory.rglob("*") if file.is_file()]
    assert not [file for file in files if SECRET.encode() in file.read_bytes()]


def test_a_trunk_cache_is_removed_from_the_node_that_reported_it(two_nodes, make_executor):
    executor = make_executor()
    executor.run_trials(FakeStage({"a": lambda: ChunkCache("reported", 1, 10).close()}))
    (directory,) = two_nodes.directory.glob("*-cache/trunks/reported")
    executor.release_trunk_caches(["reported"])
    wait_until(lambda: not directory.exists(), "the cache's removal", 30)


def test_storage_that_a_node_cannot_reach_stops_the_study(two_nodes, make_executor, tmp_path):
    executor = make_executor(tmp_path / "elsewhere")
    with pytest.raises(InputError, match=r"On the worker .*: The run directory .*elsewhere does not exist"):
        check_nodes(executor, 60)
    executor.close()
    columns = {"labels": np.zeros(1, int), "sizes": np.ones((1, 2)), "groups": None, "digests": ("",), "mpp": None}
    readable = Tiles(root=str(tmp_path), classes=("a",), paths=("summary.json",), **columns)
    executor = make_executor(sources=[readable, replace(readable, root=str(tmp_path / "gone"))])
    with pytest.raises(InputError, match=r"The tiles in .*gone cannot be read"):  # As on a node that joins later.
        executor.run_trials(FakeStage({"a": describe_worker}))


@pytest.mark.parametrize("kind", ["trial", "task"])
def test_workers_that_cannot_import_a_job_stop_the_study(kind, two_nodes, make_executor, tmp_path, monkeypatch):
    (tmp_path / f"driver_only_{kind}.py").write_text("def do_nothing(): pass")
    monkeypatch.setattr(failures, "MAX_RETRIES", 1)
    executor = make_executor()
    executor.ensure_connection()  # Ray sends the driver's import path to the workers when it connects.
    monkeypatch.syspath_prepend(tmp_path)
    function = __import__(f"driver_only_{kind}").do_nothing
    with pytest.raises(HistotuneError, match=r"A worker cannot start .*No module named 'driver_only"):
        executor.run_trials(FakeStage({"a": function})) if kind == "trial" else executor.run_jobs(
            [FakeJob(function)], ONE_CPU
        )


def test_a_trial_that_is_given_a_dead_actor_gets_another(two_nodes, make_executor):
    def kill_and_add_trial(stage, record):
        if record.id == "a" and record.status == "finished":
            os.kill(record.hardware["pid"], signal.SIGKILL)
            stage.add_trial("b")

    stage = FakeStage({"a": describe_worker}, kill_and_add_trial)
    make_executor().run_trials(stage)
    assert (len(stage.workers["b"]), stage.failures) == (2, {})


def test_the_trials_of_a_dead_node_continue_elsewhere(two_nodes, make_executor, tmp_path):
    def kill_node(stage, record):
        if all(stage.workers.values()) and not (tmp_path / "go").exists():
            kill_process_tree(two_nodes.nodes["b"])
            (tmp_path / "go").touch()

    stage = FakeStage(dict.fromkeys("wxyz", functools.partial(wait_for_file, tmp_path / "go")), kill_node)
    make_executor().run_trials(stage)
    assert sorted(workers[0]["node"] for workers in stage.workers.values()) == list("aabb")
    assert ([workers[-1]["node"] for workers in stage.workers.values()], stage.failures) == (list("aaaa"), {})
