"""Start a Ray cluster of two nodes on loopback, print its address, and obey lines of input.

An input line kills the second node. The end of the input ends the cluster.
"""

import sys

from ray._private.node import Node
from ray.cluster_utils import Cluster

# Even with usage reports and the dashboard off, this process asks cloud metadata servers who it is.
Node.start_api_server = lambda *args, **kwargs: None

QUICK_TO_NOTICE = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 5,
}
cluster = Cluster()
shared = {"node_ip_address": "127.0.0.1", "num_cpus": 1, "object_store_memory": 80 * 2**20}
cluster.add_node(
    **shared,
    include_dashboard=False,
    no_monitor=True,
    include_log_monitor=False,
    _system_config=QUICK_TO_NOTICE | {"enable_metrics_collection": False},
)
second = cluster.add_node(**shared)
print(cluster.address, flush=True)
for _ in sys.stdin:
    cluster.remove_node(second, allow_graceful=False)
    print("lost", flush=True)
cluster.shutdown()
