"""Benchmarks of jaxnet against other solvers, called peers. Run `python -m benchmarks --help` from the checkout.

- `suites/` holds the CPU benchmarks, and `gpu/` those for GPUs. `__main__.py` maps command-line names to them.
- `problems/` generates or loads their inputs, and `peers/` wraps the other solvers.
- `harness/` runs, times and reports them.
- `regression`, `convex_verdicts`, `fit_moves` and `fit_potts` are separate commands.
"""
