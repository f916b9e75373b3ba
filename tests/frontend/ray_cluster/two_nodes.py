"""A Ray cluster of two nodes, bound to loopback and contacting nobody, until stdin closes."""

import json
import sys

from ray.cluster_utils import Cluster

from selfright.frontend.processes.ray_driver import keep_to_this_host


def main():
    keep_to_this_host()
    cluster = Cluster()
    options = {"num_cpus": 2, "object_store_memory": 80 << 20, "node_ip_address": "127.0.0.1"}
    # To Ray a GPU is only a number, so a node may claim some that it lacks.
    nodes = [cluster.add_node(include_dashboard=False, num_gpus=2, **options) for _ in range(2)]
    raylets = [node.all_processes["raylet"][0].process.pid for node in nodes]
    print(json.dumps([cluster.address, raylets]), flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main()
