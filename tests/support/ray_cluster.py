"""`python ray_cluster.py FOLDER` runs a Ray cluster of two nodes on loopback.

Node N reads its devices under FOLDER/N, which is also first on its Python path.
"""

import os
import signal
import sys

from ray.cluster_utils import Cluster

if __name__ == "__main__":
    cluster = Cluster()
    for node, cpus in enumerate([5, 3]):
        os.environ["KVBATON_ROOT"] = os.environ["PYTHONPATH"] = f"{sys.argv[1]}/{node}"
        head = {} if node else {"include_dashboard": False}
        cluster.add_node(
            num_cpus=cpus,
            resources={"TPU": 0},
            object_store_memory=80 << 20,
            include_log_monitor=False,
            **head,
        )
    signal.signal(signal.SIGTERM, lambda *_: os.killpg(0, signal.SIGKILL))
    print("ready at", cluster.address, flush=True)
    signal.pause()
