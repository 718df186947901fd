"""A single host that sends itself SIGTERM: `python -m tests.backend.terminated_host ADDRESS`."""

import signal
import sys
import time

import jax

from jaxnet.backend import distributed


def main(address):
    jax.config.update("jax_cpu_collectives_implementation", None)
    jax.distributed.initialize(address, 1, 0, coordinator_bind_address=address, cluster_detection_method="deactivate")
    assert [distributed._exchange_values(value) for value in (1, 2)] == [[1], [2]]
    with distributed._exit_on_sigterm():
        signal.raise_signal(signal.SIGTERM)
        time.sleep(30)


if __name__ == "__main__":
    main(sys.argv[1])
