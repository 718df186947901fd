"""One host of a small cluster: `python -m tests.studies.cluster ADDRESS OUTPUT_DIRECTORY HOST_INDEX`."""

import json
import sys
from pathlib import Path

import jax
import numpy as np

import jaxnet as jn
from jaxnet.engine.restarts import RestartRunner


class Identity(jn.Map):
    """The identity map, whose results equal its initial states. It compiles quickly, once for each device."""

    def step(self, t, state, x, data):
        return state


def run_study_and_solve(out):
    problem, network = jn.Ising(None, 2.0 ** np.arange(12)), Identity(steps=1)
    jn.study(network, problem, restarts=641, repeats=2, out=out)
    table = jn.study(network, problem, restarts=641, repeats=7, out=out)
    values = jn.solve(problem, network, restarts=1027).values
    assert values[:641].mean() == table["mean"][0]
    return table, {"values": values.tolist(), "means": table["mean"].tolist()}


def main(address, output_directory, host_index):
    jax.config.update("jax_num_cpu_devices", 4 if host_index == "0" else 1)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_cpu_collectives_implementation", None)
    jax.distributed.initialize(
        address, 2, int(host_index), coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    used_devices, run_batch = set(), RestartRunner.run_batch

    def record_device(*arguments):
        result = run_batch(*arguments)
        used_devices.update(result.final_state.state.devices())
        return result

    RestartRunner.run_batch = record_device
    report = run_study_and_solve(Path(output_directory, "study"))[1] | {"devices": len(used_devices)}
    try:
        jn.study(Identity(), jn.Ising(None, [1]), seed=int(host_index))
    except jn.InputError as error:
        report["mismatch_rejected"] = "same arguments" in str(error)
    Path(output_directory, f"{host_index}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
