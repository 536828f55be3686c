"""Finds how far an autoscaler can grow the cluster. Ray does not report that limit, so a demand has to reveal it."""

import time
from collections.abc import Callable

from ray.util import placement_group, remove_placement_group

from histotune.execution.ray_private import read_autoscaler_report
from histotune.execution.resources import Node

REPORT_TIMEOUT_SECONDS = 30
"""The autoscaler reports every 5 s by default."""


def request_nodes(template: Node, node_count: int, heartbeat: Callable[[], None]) -> int:
    """Demand `node_count` nodes like `template`, and return how many exist or will be launched.

    This waits for the autoscaler's decision, not for the nodes. It returns 0 if no autoscaler v2 answers.
    """
    if not read_autoscaler_report().processed_version:
        return 0
    groups = [placement_group([{"CPU": template.cpus, "GPU": template.gpus}]) for _ in range(node_count)]
    try:
        demand_version, deadline = read_autoscaler_report().current_version, time.monotonic() + REPORT_TIMEOUT_SECONDS
        while (report := read_autoscaler_report()).processed_version <= demand_version:
            if time.monotonic() > deadline:
                return 0
            heartbeat()
            time.sleep(0.2)
        return sum(group.id.hex() not in report.infeasible_group_ids for group in groups)
    finally:
        for group in groups:
            remove_placement_group(group)
