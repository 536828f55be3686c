import errno
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from histotune.core.errors import HistotuneError, InputError
from histotune.data.cache import build_once
from histotune.execution.failures import JobError, classify_exception
from histotune.execution.resources import (
    Node,
    ResourceRequest,
    balance_request,
    can_substitute,
    compute_resource_request,
    count_slots,
    count_useful_nodes,
    enlarge_request,
)

GB = 1e9
HEAD, CPUS, GPUS = Node(0, 0, 8 * GB, "head"), Node(16, 0, 32 * GB, "cpus"), Node(16, 2, 64 * GB, "gpus")


@pytest.mark.parametrize(
    ("nodes", "concurrency", "memory_bytes", "expected"),
    [
        ([HEAD, CPUS], 20, GB, ResourceRequest(1, 0, 1)),
        ([HEAD, CPUS], 2, GB, ResourceRequest(8, 0, 8)),
        ([HEAD, CPUS], 20, 7 * GB, ResourceRequest(4, 0, 4)),
        ([HEAD, CPUS, GPUS], 20, 2 * GB, ResourceRequest(1, 0.25, 1)),
        ([GPUS], 20, 7 * GB, ResourceRequest(1, 0.33, 1)),
        ([GPUS], 20, 13 * GB, ResourceRequest(1, 1, 1)),
        ([GPUS], 2, 2 * GB, ResourceRequest(1, 1, 1)),
        ([Node(4, 1, 24 * GB)], 20, 5 * GB, ResourceRequest(1, 0.25, 1)),
        ([Node(4, 1, 12 * GB)], 20, 5 * GB, ResourceRequest(1, 0.5, 1)),
        ([HEAD], 20, GB, ResourceRequest(1, 0, 1)),
    ],
)
def test_the_request_of_a_trial(nodes, concurrency, memory_bytes, expected):
    assert compute_resource_request(nodes, concurrency, memory_bytes, gpu_memory_bytes=24 * GB) == expected


node_lists = st.lists(st.tuples(st.integers(1, 64), st.sampled_from([0, 1, 8])), min_size=1, max_size=4).map(
    lambda sizes: [Node(cpus + gpus, gpus, 4 * GB * cpus, str(index)) for index, (cpus, gpus) in enumerate(sizes)]
)


@given(node_lists, st.integers(1, 300), st.floats(GB, 500 * GB))
def test_a_request_fits_however_it_is_enlarged_and_keeps_its_threads(nodes, concurrency, memory_bytes):
    first = request = compute_resource_request(nodes, concurrency, memory_bytes, 24 * GB)
    for _ in range(8):
        assert count_slots(nodes, request) >= 1
        assert request.threads == first.threads
        request = enlarge_request(nodes, request)
    assert enlarge_request(nodes, request) == request


def test_a_full_disk_under_a_pixel_cache_is_not_the_trial_s_fault(tmp_path):
    def fail_to_write(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(HistotuneError) as raised:
        build_once(tmp_path / "store", fail_to_write)
    assert classify_exception(pickle.loads(pickle.dumps(JobError(classify_exception(raised.value))))).kind == "disk"


def test_weights_or_tiles_that_a_node_lacks_are_not_the_trial_s_fault():
    assert classify_exception(InputError("Cannot download the weights.")).kind == "cluster"


def test_a_resume_keeps_its_threads_where_the_cores_allow():
    assert (
        compute_resource_request([CPUS], 20, GB, 0, threads=8)
        == compute_resource_request([CPUS] * 4, 2, GB, 0, threads=8)
        == ResourceRequest(8, 0, 8)
    )
    assert compute_resource_request([CPUS], 20, 7 * GB, 0, threads=1) == ResourceRequest(4, 0, 1)
    assert compute_resource_request([Node(2, 0, 32 * GB)], 1, GB, 0, threads=8) == ResourceRequest(2, 0, 2)


@pytest.mark.parametrize(
    ("template", "concurrency", "expected"),
    [
        (Node(4, 1, GB), 3, 3),
        (Node(64, 8, GB), 9, 2),
        (Node(8, 0, GB), 5, 5),
        (Node(64, 0, GB), 5, 2),
        (CPUS, 999, 200),
    ],
)
def test_the_node_count_that_trials_can_use(template, concurrency, expected):
    assert count_useful_nodes(template, concurrency) == expected


@pytest.mark.parametrize(("host_gb", "requested_gb", "slot_count"), [(5, 0, 8), (11, 11, 5), (100, 64, 1)])
def test_host_memory_limits_the_trials_of_a_node_with_many_gpus(host_gb, requested_gb, slot_count):
    nodes = [HEAD, Node(32, 8, 64 * GB)]
    request = compute_resource_request(nodes, 20, 120 * GB, 140 * GB, host_memory_bytes=host_gb * GB)
    assert request.to_bundle().get("memory", 0) == requested_gb * GB
    assert count_slots(nodes, request) == slot_count


@pytest.mark.parametrize(
    ("gpu_count", "job_count", "memory_gb", "expected"), [(1, 2, 2, True), (1, 2, 10, False), (2, 2, 2, False)]
)
def test_quarter_gpu_workers_serve_fewer_jobs_unless_memory_or_a_gpu_is_lost(gpu_count, job_count, memory_gb, expected):
    nodes = [Node(16, gpu_count, 256 * GB)]
    existing = compute_resource_request(nodes, 20, 2 * GB, 24 * GB)
    request = compute_resource_request(nodes, job_count, memory_gb * GB, 24 * GB)
    assert existing != request
    assert can_substitute(nodes, existing, request, job_count) == expected
    assert not can_substitute(nodes, request, existing, 20)


@pytest.mark.parametrize(
    ("node", "trial_count", "expected_cpus"),
    [
        *((Node(2, 0, 8 * GB), count, cpus) for count, cpus in {1: 2, 2: 1, 3: 2, 4: 1, 10: 1, 11: 1}.items()),
        (CPUS, 3, 5),
        (CPUS, 17, 2),
        (GPUS, 3, 1),
    ],
)
def test_trials_get_more_cores_if_the_last_would_leave_many_idle(node, trial_count, expected_cpus):
    request = balance_request([node], compute_resource_request([node], trial_count, GB, 24 * GB), trial_count)
    assert (request.cpus, request.threads) == (expected_cpus, expected_cpus)
