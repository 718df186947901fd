"""Checks results with the optional internals removed: `python -m tests.backend.missing_internals`."""

import sys

import equinox.internal
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import api_util, config

import jaxnet as jn


def main():
    jax.config.update("jax_disable_most_optimizations", True)
    with pytest.MonkeyPatch.context() as patch:  # only during the import, since JAX itself uses these
        patch.delattr(api_util, "InternalFloatingPointError")
        patch.delattr(config, "jax_xla_profile_version")
        patch.delattr(config, "trace_context")
        patch.delattr(equinox.internal, "unvmap_all")
        for name in ("jax.experimental.xla_metadata", "jax.experimental.pallas"):
            patch.setitem(sys.modules, name, None)
        from jaxnet.backend import compilation, cpu_fusion, gpu_launch, internals, scopes
    assert scopes.get_trace_settings is scopes._get_public_settings and internals.unvmap_all is jnp.all
    assert isinstance(gpu_launch._import_error, ImportError)

    table = np.zeros(10_000)  # large enough for an outlined read

    @jax.jit
    def sum_first_rows(x):
        return cpu_fusion.fuse_loop(
            lambda: cpu_fusion.run_index_loop(3, lambda index, total: total + cpu_fusion.read_row(table, index), x)
        )

    for table[:] in (1, 2):
        function = compilation.CompiledFunction(sum_first_rows, jax.devices()[0], np.float32(0))
        assert function(np.float32(0)) == 3 * table[0]
        assert "xla_cpu_small_call" not in function.executable.traced.lower().as_text()
    with pytest.raises(jn.InputError, match="Mosaic GPU is unavailable"):
        jn.solve(jn.load("hopfield10"), "slf_tsp", restarts=2, steps=1, kernel="pallas")


if __name__ == "__main__":
    main()
