"""The programs that a GPU would run can be lowered, and compile where JAX's CUDA plugin is installed."""

import dataclasses
import functools
import os

import jax
import pytest

import jaxnet as jn
from benchmarks.gpu import offline_compilation
from benchmarks.gpu.offline_compilation import GPU_MODELS, compile_program, inspect_kernel, lower_program, trace_call
from jaxnet.engine.gpu.eligibility import COMPUTE_CAPABILITIES
from tests.conformance import cases as conformance
from tests.engine.gpu.kernel_cases import CASES, make_graph
from tests.engine.gpu.test_staging import record_all
from tests.helpers import flatten_tree, make_euclidean_tsp

H100 = GPU_MODELS["H100"]
TPU = offline_compilation.GpuModel("TPU v5", "0.0", 0, platform="tpu")

COMPILED_CASES = CASES | {
    f"every primitive, {dtype}": functools.partial(record_all, dtype) for dtype in ("float32", "float64")
}

needs_plugin = pytest.mark.skipif(not offline_compilation.has_cuda_plugin(), reason="JAX's CUDA plugin is absent")


def trace_loop(call, gpu):
    """Return the program that contains the loop, as the default plan builds it for `gpu`."""
    programs = trace_call(call, gpu, is_pinned=True)
    return next(programs[name] for name in ("run_restarts", "run_segment", "_advance_in_lockstep") if name in programs)


def uses_pallas(call, gpu):
    return "mosaic_gpu" in lower_program(trace_loop(call, gpu), gpu)


@pytest.mark.parametrize("call", CASES.values(), ids=CASES)
def test_default_plan_launches_one_kernel(call):
    program = trace_loop(call, H100)
    text = lower_program(program, H100)
    assert text.count("@mosaic_gpu") == 1
    assert "callback" not in text


@needs_plugin
@pytest.mark.parametrize("call", COMPILED_CASES.values(), ids=COMPILED_CASES)
def test_default_plan_compiles(call):
    assert compile_program(trace_loop(call, H100), H100) == 1


def count_launches(gpu, names):
    return [compile_program(trace_loop(COMPILED_CASES[name], gpu), gpu) for name in names]


@needs_plugin
@pytest.mark.parametrize("name", sorted(GPU_MODELS.keys() - {"H100"}))
def test_every_supported_architecture_compiles(name):
    """The first case has every instruction that depends on the architecture. The oldest GPU compiles each layout."""
    names = ["chen_aihara_tsp, 30 cities"]
    if name == "A100":
        names += ["sparse spins, float weights", "dense spins, integer weights", "every primitive, float64"]
    assert offline_compilation.run_in_new_process(count_launches, GPU_MODELS[name], names) == [1] * len(names)


def test_supported_architectures_match_the_compiled_gpu_models():
    assert {gpu.compute_capability for gpu in GPU_MODELS.values()} == set(COMPUTE_CAPABILITIES)


@needs_plugin
def test_kernel_for_100_cities_spills_no_registers():
    report = inspect_kernel(
        trace_loop(lambda: jn.solve(make_euclidean_tsp(100), "slf_tsp", restarts=10_000), H100), H100
    )
    assert (report.launches_per_block, report.spilled_bytes) == (1, 0)


@pytest.mark.parametrize("name", ["study", "tune"])
def test_problems_of_one_shape_share_one_launch(name):
    problems = [make_euclidean_tsp(9, seed) for seed in range(8)]
    calls = {
        "study": lambda: jn.study("slf_tsp", problems, grid={"D": [1, 2]}, restarts=10),
        "tune": lambda: jn.tune("slf_tsp", problems, ["D", "lam"]),
    }
    program = trace_loop(calls[name], H100)
    assert lower_program(program, H100).count("@mosaic_gpu") == 1
    assert (9, 9, 8) in [aval.shape for aval in program.traced.jaxpr.in_avals]
    assert not offline_compilation.has_cuda_plugin() or compile_program(program, H100) == 1


def test_other_gpus_and_large_dense_problems_use_xla():
    call, turing = (
        functools.partial(jn.solve, make_euclidean_tsp(8), "slf_tsp", restarts=64),
        dataclasses.replace(H100, compute_capability="7.5"),
    )
    assert uses_pallas(call, H100)
    assert not uses_pallas(call, turing)
    assert not uses_pallas(functools.partial(call, kernel="xla"), H100)
    with pytest.raises(jn.InputError, match="compute capability"):
        trace_loop(functools.partial(call, kernel="pallas"), turing)
    dense = functools.partial(jn.solve, make_graph(600, 1, True), restarts=64)
    assert not uses_pallas(dense, H100)
    assert uses_pallas(functools.partial(dense, kernel="pallas"), H100)


XLA_CASES = {name: case for name, case in conformance.CASES.items() if not case.network.serial} | {
    name: conformance.make_case(jn.presets.get(name), conformance.make_ising)
    for name in ("slf_spins", "hopfield_spins")
}


@pytest.mark.parametrize(("gpu", "platform"), [(H100, "cuda"), (TPU, "tpu")], ids=["cuda", "tpu"])
@pytest.mark.parametrize("case", XLA_CASES.values(), ids=XLA_CASES)
def test_xla_loop_lowers(case, gpu, platform):
    problem, options = case.make_problem(0), {"restarts": 8, "kernel": "xla"}
    options |= {"dtype": "float32"} if gpu is TPU else {}  # float64 would run on the host
    call = (
        functools.partial(jn.solve, problem, case.network)
        if case.has_problem
        else functools.partial(jn.simulate, case.network)
    )
    text = lower_program(trace_loop(functools.partial(call, **options), gpu), gpu, platform)
    assert "stablehlo.while" in text
    assert "callback" not in text
    assert "xla_cpu_small_call" not in text
    assert gpu is not TPU or "f64" not in text


@pytest.mark.parametrize("case", conformance.TOUR_AND_FUNCTION_CASES.values(), ids=conformance.TOUR_AND_FUNCTION_CASES)
def test_gradient_of_rollout_lowers(case):
    problem = case.make_problem(0)
    state = jax.eval_shape(lambda: jax.tree.map(lambda leaf: leaf[0], jn.starts(case.network, problem, 1)))
    gradient = jax.grad(lambda state: flatten_tree(jn.rollout(case.network, problem, state, 4)).sum())
    text = jax.jit(gradient).trace(state).lower(lowering_platforms=("cuda", "tpu")).as_text()
    assert "stablehlo.while" in text
    assert "callback" not in text


@pytest.mark.parametrize(
    ("call", "is_on_gpu"),
    [
        (lambda: jn.solve(make_euclidean_tsp(10), "slf_tsp", restarts=2, steps=1), False),
        (lambda: jn.solve(make_euclidean_tsp(10), "slf_tsp", restarts=100_000), True),
        (lambda: jn.study("slf_tsp", make_euclidean_tsp(10), restarts=2, steps=1), False),
        (lambda: jn.study("slf_tsp", make_euclidean_tsp(10), restarts=100_000), True),
        (lambda: jn.study("moves", make_euclidean_tsp(6), restarts=20_000, steps=1), False),
        (lambda: jn.simulate(jn.Lorenz(), steps=1), False),
        (lambda: jn.simulate(jn.Lorenz(), restarts=2000 * os.process_cpu_count(), steps=1), True),
    ],
)
def test_entry_points_use_the_same_device_selection_rule(call, is_on_gpu):
    assert bool(trace_call(call, H100)) == is_on_gpu
