"""One host of a two-host cluster with invalid inputs: `python -m tests.cli.failing_cluster ADDRESS HOST_INDEX`."""

import sys
import time

import jax

import jaxnet as jn
from jaxnet import cli
from jaxnet.backend import distributed, persistent_cache
from jaxnet.cli import commands


def main(address, host_index):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_cpu_collectives_implementation", None)
    jax.distributed.initialize(
        address, 2, int(host_index), coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    commands._initialize_cluster = lambda: None
    persistent_cache.enable_cache = lambda: None
    file = "absent.tsp" if host_index == "1" else "hopfield10"
    print(cli.main(["study", file, "--network", "slf_tsp", "--distributed"]), flush=True)
    try:
        jn.tune("slf_tsp", jn.load("hopfield10"), "D", updates=int(host_index))
    except jn.InputError as error:
        print(error, flush=True)

    def sleep_on_host_1():
        print("working", flush=True)
        time.sleep(600 * int(host_index))  # host 0 waits for host 1

    distributed.gather_results(sleep_on_host_1)


if __name__ == "__main__":
    main(*sys.argv[1:])
