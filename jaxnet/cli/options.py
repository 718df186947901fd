"""The argument parser of the command-line interface."""

from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from fractions import Fraction
from pathlib import Path

import jaxnet as jn

_FILE_HELP = (
    "Read a table or a NumPy, TSPLIB, QAPLIB, Gset, Beasley, OR-Library, DIMACS, Matrix Market, NetworkX, qbsolv or "
    "dimod COO file, or use a built-in city set: cities8, hopfield10, cities20 or hopfield30."
)
_NETWORK_HELP = "Use a preset, such as moves, potts or slf_tsp, or a saved network. The default depends on the problem."
_GRID_HELP = "Sweep a parameter or `steps` over a list, as in D=1,2,3, or evenly, as in D=1:3:9 for nine values."
_OBJECTIVE_HELP = "Optimize the mean (default), success_rate, time_to_solution, or best_of=N restarts."
_REFERENCE_HELP = (
    "Measure the success rate against one VALUE for each FILE, or against NAME=VALUE for the problems that the table "
    "labels NAME (default: the best value found)."
)
_KINDS = ("tsp", "qap", "maxcut", "independent_set", "coloring", "qubo", "ising", "maxsat")
_MAX_GRID_VALUES = 10**6


def build_parser() -> ArgumentParser:
    """Return the parser of `jaxnet` and its subcommands `solve`, `tune` and `study`."""
    parser = ArgumentParser("jaxnet", description="Solve optimization problems with recurrent neural networks.")
    parser.add_argument("--version", action="version", version=f"jaxnet {jn.__version__}")
    # For the commands that lack these options.
    parser.set_defaults(distributed=False, out=None, start=None, time_limit=None, validation=None)
    commands = parser.add_subparsers(required=True, dest="command")
    _add_solve_arguments(commands.add_parser("solve", help="Solve a tour, assignment, graph, QUBO or SAT problem."))
    _add_tune_arguments(commands.add_parser("tune", help="Optimize a network's parameters for a set of problems."))
    _add_study_arguments(commands.add_parser("study", help="Evaluate networks over a grid of parameter values."))
    for command_parser in commands.choices.values():
        _add_common_arguments(command_parser)
    return parser


def _add_solve_arguments(parser: ArgumentParser) -> None:
    parser.description = "Solve the problem in FILE. Indices start at 0. Ctrl-C prints the best result so far."
    parser.epilog = "Exit status: 0 solved, 1 no valid solution, 2 invalid input, 130 interrupted."
    add = parser.add_argument
    add("file", metavar="FILE", help=_FILE_HELP)
    add("--network", metavar="NAME|FILE", help=_NETWORK_HELP)
    add("--restarts", type=int, metavar="N", help="Run N independent restarts instead of the default planned search.")
    add("--time-limit", type=float, metavar="S", help="Stop after S seconds, excluding compilation.")
    add("--target", type=float, metavar="VALUE", help="Stop at the first solution that is at least as good as VALUE.")
    add("--reference", type=float, metavar="VALUE", help="Report the gap and the success rate relative to VALUE.")
    add("--start", metavar="FILE", help="Start from the solution in FILE, a .tour or .sln file.")
    add("--polish", action="store_true", help="Finish with local search, and report the values before and after it.")
    add("--plot", type=Path, metavar="OUT.png", help="Plot the tour, graph or clauses, or else the restarts' values.")


def _add_tune_arguments(parser: ArgumentParser) -> None:
    parser.description = "Tune a network's parameters by gradient descent. Run the result with `solve --network FILE`."
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help=_FILE_HELP)
    add("--network", metavar="NAME|FILE", help=_NETWORK_HELP)
    add("--params", nargs="+", required=True, metavar="NAME", help="Tune these parameters, such as A,B,D,lam, or all.")
    add("--objective", default="mean", type=_parse_objective, metavar="NAME", help=_OBJECTIVE_HELP)
    add("--reference", nargs="+", type=_parse_reference, metavar="[NAME=]VALUE", help=_REFERENCE_HELP)
    add("--starts", type=int, metavar="N", help="Search from N initial points (default: up to 8).")
    add("--validation", nargs="+", metavar="FILE", help="Require an improvement on these held-out problems too.")
    add("--updates", type=int, metavar="N", help="Take N optimizer steps (default: 80 to 400, until convergence).")
    add("--restarts", type=int, metavar="N", help="Run N restarts in each update (default: 512 for most objectives).")
    add("--gradient", default="smoothed", choices=["smoothed", "exact"], help="Use this gradient (default: smoothed).")
    add("--out", type=Path, metavar="FILE", help="Save the tuned network to FILE.")
    add("--overwrite", action="store_true", help="Allow --out to replace an existing file.")
    add("--plot", type=Path, metavar="OUT.png", help="Plot the loss and the parameters over the updates.")
    add("--distributed", action="store_true", help="Distribute the work over the hosts of a SLURM or MPI job.")


def _add_study_arguments(parser: ArgumentParser) -> None:
    parser.description = "Run independent restarts of each network, at each grid point, on each problem."
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help=_FILE_HELP)
    add("--network", action="append", metavar="NAME|FILE", help=f"{_NETWORK_HELP} Repeat it to compare networks.")
    add("--grid", action="append", default=[], type=_parse_grid_axis, metavar="NAME=VALUES", help=_GRID_HELP)
    add("--restarts", type=int, default=100, metavar="N", help="Run N restarts for each table row (default: 100).")
    add("--repeats", type=int, default=1, metavar="N", help="Compute N rows for each combination (default: 1).")
    add("--stretch", action="store_true", help="Fit each network's anneal to the run, so a short run completes it.")
    add("--reference", nargs="+", type=_parse_reference, metavar="[NAME=]VALUE", help=_REFERENCE_HELP)
    out_help = "Write checkpoints and results to DIR. Repeat the command to resume, or with more work to extend it."
    add("--out", type=Path, metavar="DIR", help=out_help)
    add("--csv", action="store_true", help="Print the full table as CSV instead of the summary.")
    add("--latex", action="store_true", help="Print the main columns as a LaTeX table instead of the summary.")
    add("--plot", type=Path, metavar="OUT.png", help="Plot the success rate over the grid.")
    add("--distributed", action="store_true", help="Distribute the work over the hosts of a SLURM or MPI job.")


def _add_common_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    set_help = "Override a parameter of the network, as in lam=1/3 or scale=1."
    add("--set", action="append", default=[], type=_parse_assignment, metavar="NAME=VALUE", help=set_help)
    add("--kind", choices=_KINDS, help="Specify the problem type if FILE is ambiguous.")
    add("--metric", metavar="NAME", help="Use the metric euclidean, manhattan, maximum, great_circle or a TSPLIB type.")
    add("--layout", metavar="NAME", help="Read FILE as coordinates, lat-lon, lon-lat, matrix, edges, one-way or gset.")
    add("--sheet", metavar="NAME", help="Read this sheet of an xlsx workbook.")
    add("--maximize", action=BooleanOptionalAction, help="Maximize a QUBO (default: only in an OR-Library file).")
    add("--color-count", type=int, metavar="N", help="Color the graph with N colors. This implies --kind coloring.")
    add("--instance", type=int, metavar="N", help="Read problem N, from 1, of an OR-Library file that has several.")
    add("--steps", type=int, metavar="N", help="Run each restart for N steps (default: set by the network).")
    add("--update", default="synchronous", metavar="ORDER", help="Use synchronous (default), block or serial updates.")
    add("--dtype", metavar="TYPE", help="Compute in float32 or float64. The default is float32 for most problems.")
    add("--kernel", choices=["xla", "pallas"], help="Use this kernel (default: pallas on a GPU, where it is eligible).")
    add("--seed", type=int, default=0, metavar="N", help="Use the random seed N (default: 0).")
    add("--json", action="store_true", help="Print one JSON object instead of the summary.")


def _parse_assignment(text: str) -> tuple[str, float | str]:
    """Parse NAME=VALUE. The value remains a string unless it is a number."""
    name, separator, value = text.partition("=")
    if not separator:
        raise ArgumentTypeError(f"the value must have the form NAME=VALUE, such as D=3, but is {text!r}")
    try:
        return name, _parse_number(value)
    except ValueError, ZeroDivisionError:
        return name, value


def _parse_objective(text: str) -> str | int:
    """Return the count of `best_of=N`, or else `text`, which `tune` validates."""
    name, _, count = text.partition("=")
    if name == "best_of" and not count.isdecimal():
        raise ArgumentTypeError(f"the value must have the form best_of=N with an integer N, but is {text!r}")
    return int(count) if name == "best_of" else text


def _parse_reference(text: str) -> tuple[str | None, float]:
    """Parse VALUE or NAME=VALUE into the name, if any, and the value."""
    name, separator, value = text.rpartition("=")
    try:
        return name if separator else None, float(value)
    except ValueError:
        raise ArgumentTypeError(f"the value must be a number or have the form NAME=NUMBER, but is {text!r}") from None


def _parse_grid_axis(text: str) -> tuple[str, list[float]]:
    """Parse NAME=1,2,3, or NAME=FIRST:LAST:COUNT for COUNT evenly spaced values, into the name and the values."""
    name, _, values = text.partition("=")
    try:
        if ":" not in values:
            return name, list(map(_parse_number, values.split(",")))
        first, last, count = values.split(":")
        if 2 <= (n := int(count)) <= _MAX_GRID_VALUES:
            return name, [(_parse_number(first) * (n - 1 - i) + _parse_number(last) * i) / (n - 1) for i in range(n)]
    except ValueError, ZeroDivisionError:
        pass
    raise ArgumentTypeError(f"the value must have the form NAME=1,2,3 or NAME=FIRST:LAST:COUNT, but is {text!r}")


def _parse_number(text: str) -> float:
    """Parse a decimal number or a fraction such as 1/3."""
    return float(Fraction(text) if "/" in text else text)
