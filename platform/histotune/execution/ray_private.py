"""The only use of Ray's private API. `test_privacy.py` and `test_autoscaling.py` fail if Ray changes it."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple


@contextlib.contextmanager
def restrict_to_loopback() -> Iterator[None]:
    """Keep a Ray that starts in this block from replacing 127.0.0.1 with the machine's external address.

    The public switch is an environment variable that Ray reads on import, which a notebook may have done already.
    """
    from ray._private import ray_constants

    previous, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = previous


class AutoscalerReport(NamedTuple):
    """The latest decision of Ray's autoscaler v2."""

    current_version: int
    """The version of the cluster's state now."""
    processed_version: int
    """The version that the decision is based on, or 0 if there is no such autoscaler."""
    infeasible_group_ids: set[str]
    """The pending placement groups for which it will launch no node."""


def read_autoscaler_report() -> AutoscalerReport:
    """Read what `ray.autoscaler.v2.sdk.get_cluster_status` reads, whose result omits these fields."""
    import ray
    from ray._raylet import GcsClient  # type: ignore[attr-defined]
    from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply  # type: ignore[attr-defined]

    client = GcsClient(ray.get_runtime_context().gcs_address)
    reply = GetClusterStatusReply.FromString(client.get_cluster_status(timeout_s=60))
    return AutoscalerReport(
        reply.cluster_resource_state.cluster_resource_state_version,
        reply.autoscaling_state.last_seen_cluster_resource_state_version,
        {request.details.partition(":")[0] for request in reply.autoscaling_state.infeasible_gang_resource_requests},
    )
