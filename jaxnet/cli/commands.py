"""The `solve`, `tune` and `study` commands. Each prints its result before plotting, in case plotting fails."""

import contextlib
import json
import math
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path

import jax
import numpy as np

import jaxnet as jn
from jaxnet.backend import distributed
from jaxnet.core.problem import Problem, get_names
from jaxnet.formatting import escape_control_characters
from jaxnet.io import atomic
from jaxnet.io.formats import qaplib
from jaxnet.io.formats.options import LoadOptions
from jaxnet.io.serialization import saved_files
from jaxnet.validation import InputError

_COMMON_OPTIONS = ("restarts", "steps", "update", "dtype", "seed", "kernel")  # passed to the library unchanged


def run_command(options: Namespace) -> int:
    """Run `options.command` and return its exit status. An error on one host ends the command on all hosts."""
    if options.distributed:
        _initialize_cluster()
    with distributed.propagate_errors():
        _check_output_paths(options)
        return {"solve": _run_solve, "tune": _run_tune, "study": _run_study}[options.command](options)


def _run_solve(options: Namespace) -> int:
    problem = _load_problem(options.file, options)
    needs_grid = options.update != "synchronous" or options.kernel == "pallas"
    network_name = options.network or jn.presets.get_default_name(problem, needs_grid=needs_grid)
    start = options.start and jn.load(options.start)
    network = _load_network(network_name, options) if options.network or options.set else None
    arguments = {name: vars(options)[name] for name in (*_COMMON_OPTIONS, "time_limit", "target", "reference")}
    result = jn.solve(problem, network, start=start, polish=options.polish, **arguments)
    if network is None:  # the default search may have run another network
        names = network_name, *jn.presets.PRESETS
        network_name = next(name for name in names if isinstance(result.network, type(jn.presets.get(name))))
    _print_report(_build_json_report(result, network_name, options) if options.json else _format_text_report(result))
    if options.plot and result.solution is not None:
        _save_plot(_choose_plot(problem), result, options.plot)
    return 130 if result.stopped_by == "interrupt" else int(result.solution is None)


def _run_tune(options: Namespace) -> int:
    from jaxnet.tuning.result import as_parameter_array

    problems = [_load_problem(file, options) for file in options.files]
    validation = options.validation and [_load_problem(file, options) for file in options.validation]
    network = _load_network(options.network or jn.presets.get_default_name(problems[0]), options)
    if options.out and atomic.resolve_destination(options.out).exists() and not options.overwrite:
        raise InputError(f"--out {options.out} already exists. Choose another path, or pass --overwrite.")
    params = [name for names in options.params for name in names.split(",") if name]
    arguments = {name: vars(options)[name] for name in (*_COMMON_OPTIONS, "updates", "gradient", "starts")}
    arguments["objective"] = jn.BestOf(options.objective) if isinstance(options.objective, int) else options.objective
    arguments["reference"] = _collect_references(options.reference)
    tuned = jn.tune(network, problems, params, validation=validation, **arguments)
    if distributed.is_primary_host():
        report = {"improved": tuned.improved, "before": tuned.before._asdict(), "after": tuned.after._asdict()}
        attributes = "converged", "unconverged", "has_finite_loss", "stopped_by", "settings"
        report |= {name: getattr(tuned, name) for name in attributes}
        parameters = {
            name: None if value is None else as_parameter_array(value) for name, value in tuned.parameters.items()
        }
        _print_report({"parameters": parameters} | report if options.json else str(tuned))
        if options.out:
            jn.save(options.out, tuned.network, overwrite=options.overwrite, notes=report | {"files": options.files})
        if options.plot:
            _save_plot(jn.plot.tuning, tuned, options.plot)
    return 130 if tuned.stopped_by else 0


def _run_study(options: Namespace) -> int:
    problems = [_load_problem(file, options) for file in options.files]
    network_names = options.network or [jn.presets.get_default_name(problems[0])]
    networks = {name: _load_network(name, options) for name in network_names}
    if len(grid := dict(options.grid)) < len(options.grid):
        raise InputError("--grid names a parameter more than once. List all its values in one option, as in D=1,2,3.")
    if options.latex and (options.csv or options.json):
        raise InputError("--latex cannot be combined with --csv or --json. With --out, table.csv is written too.")
    if options.plot and not grid:
        raise InputError("--plot requires at least one --grid option, which defines the axis of the plot.")
    arguments = {name: vars(options)[name] for name in (*_COMMON_OPTIONS, "repeats", "stretch", "out")}
    table = jn.study(networks, problems, grid=grid, reference=_collect_references(options.reference), **arguments)
    if distributed.is_primary_host():
        if options.json:
            _print_report({"rows": list(table), "stopped_by": table.stopped_by, "settings": table.settings})
        elif options.latex:
            _print_report(table.to_latex().rstrip())
        else:
            _print_report("\n".join(table.to_csv().splitlines()) if options.csv else str(table))
        if options.plot:
            is_heat_map = len(grid) > 1 and len(networks) == 1
            _save_plot(jn.plot.heat_map if is_heat_map else jn.plot.curves, table, options.plot)
    return 130 if table.stopped_by else 0


def _collect_references(pairs: list[tuple[str | None, float]] | None) -> list[float] | dict[str, float] | None:
    """Convert the (name, value) `pairs` of --reference to a list of values, or to a dict if they have names."""
    if pairs is None:
        return None
    if not (by_name := {name: value for name, value in pairs if name is not None}):
        return [value for _, value in pairs]
    if len(by_name) < len(pairs):
        names = [name for name, _ in pairs]
        raise InputError(f"--reference must give every value a different name, or none a name, but has {names}.")
    return by_name


def _load_problem(file: str, options: Namespace) -> Problem:
    """Load `file` with the reader options, and raise an `InputError` if it contains anything but a problem."""
    problem = jn.load(file, **{name: vars(options)[name] for name in LoadOptions._fields})
    if isinstance(problem, Problem):
        return problem
    if saved_files.is_saved_file(file) or isinstance(problem, jn.Table):
        raise InputError(f"{file} contains a {type(problem).__name__}, not a problem. Pass a network with --network.")
    raise InputError(f"{file} contains a solution, not a problem. Pass the corresponding .tsp or .dat file.")


def _load_network(name: str, options: Namespace) -> jn.Network:
    """Return the preset `name`, or the network in the saved file `name`, with the overrides of --set."""
    if not _is_network_file(name):
        return jn.presets.get(name, **dict(options.set))
    saved = saved_files.load_value(Path(name).expanduser())
    if not isinstance(network := getattr(saved, "network", saved), jn.Network):
        raise InputError(f"{name} must contain a network, a `Result` or a `Tuned`, but has a {type(saved).__name__}.")
    return network.replace(**dict(options.set))


def _initialize_cluster() -> None:
    try:
        jax.distributed.initialize()
    except ValueError as error:
        raise InputError(f"--distributed detected no cluster ({error}). Launch it with srun or mpirun.") from None


def _choose_plot(problem: Problem) -> Callable[..., object]:
    """Return the plot of a solution of `problem`, or that of the restarts' values if it has none."""
    if isinstance(problem, jn.GraphColoring | jn.IndependentSet | jn.MaxCut):
        return jn.plot.graph
    if isinstance(problem, jn.BinaryProgram | jn.MaxSAT):
        return jn.plot.constraints
    return jn.plot.tour if isinstance(problem, jn.TSP) else jn.plot.spread


def _save_plot(plot_function: Callable[..., object], result: object, path: Path) -> None:
    from jaxnet.plot import files  # Matplotlib is slow to import

    files.save_plot(plot_function, result, path)


def _print_report(report: str | Mapping[str, object]) -> None:
    """Print a string unchanged, or a mapping as one line of JSON."""
    print(report if isinstance(report, str) else json.dumps(_as_json_value(report)), flush=True)


def _as_json_value(value: object) -> object:
    """Recursively convert arrays to lists, and NaN and infinity, which JSON lacks, to None."""
    if isinstance(value, dict):
        return {key: _as_json_value(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return _as_json_value(value.tolist())
    if isinstance(value, list | tuple):
        return list(map(_as_json_value, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _list_names(result: jn.Result) -> list[str] | None:
    """Return the name for each entry of the solution, or None if there are no names or no solution."""
    if get_names(result.problem) is None or (solution := result.named_solution) is None:
        return None
    return list(map(str, solution))


def _format_text_report(result: jn.Result) -> str:
    """Return the summary of `result`, followed by the file's interpretation, the solution and its names."""
    details = {"read as": result.problem.reading}
    if result.solution is not None:
        details["tour" if isinstance(result.problem, jn.TSP) else "solution"] = " ".join(map(str, result.solution))
        names = _list_names(result) or []
        if names and not isinstance(result.problem, jn.TSP):
            names = [f"{name}={value}" for name, value in zip(names, result.solution, strict=True)]
        details["names"] = ", ".join(names)
    lines = [f"  {label:<9}{escape_control_characters(text)}" for label, text in details.items() if text]
    return "\n".join([str(result), *lines])


def _build_json_report(result: jn.Result, network_name: str, options: Namespace) -> dict[str, object]:
    """Return the object that `solve --json` prints."""
    report = {
        "name": result.problem.name,
        "n": result.problem.n,
        "valid": result.solution is not None,
        "solution": result.solution,
        "names": _list_names(result),
        "reading": result.problem.reading,
        "network": network_name,
        "set": {name: str(value) for name, value in options.set},
        "settings": result.settings,
    }
    attributes = "value unpolished_value origin valid_rate success_rate restarts_run reheated stopped_by scale"
    return report | {name: getattr(result, name) for name in (*attributes.split(), "seconds", "compile_seconds")}


def _is_network_file(name: str) -> bool:
    """Return whether `name`, a value of --network, is a path rather than the name of a preset."""
    path = Path(name).expanduser()
    return bool(saved_files.is_saved_file(path) or path.suffix or os.sep in name)


def _check_output_paths(options: Namespace) -> None:
    """Raise an `InputError` if --plot is not writable, or --out or --plot is the same file as an input or an output."""
    outputs: list[tuple[str, Path]] = []
    if options.out:
        from jaxnet.studies import checkpoint

        paths = checkpoint.list_paths(options.out.expanduser()) if options.command == "study" else [options.out]
        outputs += [("--out", path) for path in paths]
    if options.plot:
        from jaxnet.plot import files  # Matplotlib is slow to import

        files.check_destination(options.plot)
        outputs.append(("--plot", options.plot))
    descriptions = {_identify_file(path): f"the input {path}" for path in _list_input_files(options)}
    with contextlib.suppress(AttributeError, OSError, ValueError):  # standard output may have no file descriptor
        status = os.fstat(sys.stdout.fileno())
        descriptions.setdefault((status.st_dev, status.st_ino), "standard output")
    for flag, path in outputs:
        if conflict := descriptions.get(identity := _identify_file(path)):
            raise InputError(f"{flag} would write {path}, which is the same file as {conflict}. Choose another path.")
        descriptions[identity] = f"{path} of {flag}"


def _list_input_files(options: Namespace) -> list[Path]:
    """Return the files that the command reads. Built-in problems and presets have none."""
    networks = options.network if isinstance(options.network, list) else [options.network]
    names = [name for name in networks if name and _is_network_file(name)]
    names += [options.file, options.start] if options.command == "solve" else options.files + (options.validation or [])
    paths = [Path(name).expanduser() for name in names if name]
    if options.start:
        paths += qaplib.list_problem_paths(Path(options.start).expanduser())
    return [path for path in paths if path.is_file()]


def _identify_file(path: Path) -> Hashable:
    """Return a key that is equal for all aliases of `path`: its inode, or its resolved path if it does not exist."""
    resolved = os.path.realpath(path.expanduser())
    try:
        status = os.stat(resolved)
    except OSError:
        return os.path.normcase(resolved)
    return status.st_dev, status.st_ino
