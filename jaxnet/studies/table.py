"""The result of `study`."""

import dataclasses
from collections.abc import Mapping

import equinox as eqx
import numpy as np

from jaxnet.core.network import Network
from jaxnet.core.parameter_grid import find_grid_value
from jaxnet.studies.column_table import ColumnTable
from jaxnet.studies.columns import SOLUTION_COST_COLUMNS, migrate_columns
from jaxnet.studies.comparison import PairedComparison, RowComparer
from jaxnet.studies.grouping import group_rows
from jaxnet.studies.records import RestartRecords
from jaxnet.studies.scaling import ScalingTable, compute_scaling
from jaxnet.validation import InputError, as_count, check_choice

type Selection = str | Network | Mapping[str, str | float] | Table

_MAX_NAMED_PROBLEMS = 20  # in a note


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Table(ColumnTable):
    """The result of `study`, with a row for each network, problem, grid point and repeat.

    `table["valid_rate"]` returns a column, and iteration yields each row as a dict. `to_csv`, `to_latex` and
    `to_pandas` export it.

    Attributes:
        columns: The NumPy array of each column, by name.
        solutions: The best solution found for each problem, by name.
        networks: The networks without the grid's values, by name.
        stopped_by: "interrupt" if the study is unfinished, so that its rows cover only completed restarts, or None.
        settings: The settings of the call, including defaults.
        records: The results of individual restarts, which `compare` uses, or None if none were stored.
    """

    _FIRST_STATISTIC = "restarts"
    _PRINTED_STATISTICS = (
        *("restarts", "valid_rate", "success_rate", "success_low", "success_high"),
        *("best", "mean", "mean_gap", "time_to_solution"),
    )
    _LATEX_STATISTICS = ("valid_rate", "success_rate", "mean_gap", "time_to_solution")

    columns: dict[str, np.ndarray]
    solutions: dict[str, np.ndarray]
    networks: dict[str, Network]
    stopped_by: str | None
    settings: dict[str, object]
    records: RestartRecords | None = None

    @property
    def notes(self) -> list[str]:
        """The sentences that qualify the numbers. They follow the printed table and its LaTeX."""
        notes, is_best_seen = [], self.columns.get("reference_given", np.ones(len(self))) == 0
        if names := list(dict.fromkeys(self["problem"][is_best_seen].tolist())):
            omitted_count = len(names) - _MAX_NAMED_PROBLEMS
            listed = ", ".join(names[:_MAX_NAMED_PROBLEMS]) + f" and {omitted_count:,} more" * (omitted_count > 0)
            scope = "" if is_best_seen.all() else f" for {listed}"
            notes.append(f"The reference{scope} is only the best value seen, which may not be optimal.")
        return notes + [f"Unfinished: stopped by the {self.stopped_by}."] * bool(self.stopped_by)

    def where(self, **values: str | float) -> Table:
        """Return the rows whose columns have `values`, as in `table.where(problem="berlin52", D=2)`.

        A number selects the nearest value of its column, if the two differ only by float32 rounding.
        """
        mask = self._match_rows(values)
        columns = {name: column[mask] for name, column in self.columns.items()}
        return dataclasses.replace(self, columns=columns, records=self.records and self.records.select_rows(mask))

    def compare(self, a: Selection, b: Selection, *, seen: bool = False) -> PairedComparison:
        """Test whether `a` and `b` differ in value, success and validity, pairing the restarts that share a start.

        On one problem, the tests count starts, and are McNemar's exact test and the exact sign test. On several,
        Wilcoxon's signed-rank test counts problems, and `by_problem` has the tests on each.

        Args:
            a: A network or its name, a dict of labels such as `{"D": 2}` or `{"network": "x", "steps": 500}`, or a
                result of `where`, whose labels are those that are constant in it.
            b: The same for the other side. Rows are paired if they agree in every label that `a` or `b` omits.
            seen: Whether to compare each restart's best state instead of its final state.
        """
        (a_labels, a_mask), (b_labels, b_mask) = self._resolve_selection("a", a), self._resolve_selection("b", b)
        names = [
            ", ".join(f"{name}={value}" for name, value in selection.items()) for selection in (a_labels, b_labels)
        ]
        if not (varied := [name for name in a_labels if name in b_labels]):
            raise InputError(
                f"`a` and `b` must have a label in common to compare its values, but are {a_labels} and {b_labels}."
            )
        if self.records is None:
            raise InputError(
                "`compare` needs records of individual restarts, but this table has none. It is empty, or an earlier "
                "version of jaxnet ran its restarts. Run the study again with another `out`."
            )
        comparer = RowComparer(self.columns, self.labels, self.records, bool(seen))
        return comparer.compare_rows((names[0], names[1]), (a_mask, b_mask), varied)

    def scaling(self, value: str = "time_to_solution", *, seed: int = 0) -> ScalingTable:
        """Return the median of `value` over the problems of each size, at the best run length on the axis `steps`.

        Args:
            value: "time_to_solution" or "steps_to_solution", or either with the prefix "seen_". Repeats are pooled.
            seed: The seed of the bootstrap over problems, which gives the 95% intervals.
        """
        check_choice("`value`", value, SOLUTION_COST_COLUMNS)
        columns = compute_scaling(self.columns, self.labels, value, as_count("seed", seed, 0, 2**64 - 1))
        return ScalingTable(columns, value, self.notes)

    def _migrate_loaded(self) -> Table:
        """Return this table with the columns that its file lacks."""
        columns = migrate_columns(self.columns, self.solutions, self.settings.get("reference"))
        return dataclasses.replace(self, columns=columns)

    def _match_rows(self, values: Mapping[str, str | float]) -> np.ndarray:
        """Return the mask of the rows whose columns have `values`. Raise an `InputError` if there are none."""
        mask = np.ones(len(self), bool)
        for name, value in values.items():
            column = self[name]
            is_text = isinstance(value, str)
            if not is_text and (np.ndim(value) or np.asarray(value).dtype.kind not in "biuf"):
                raise InputError(f"`{name}` must be one name or one number, but is {value!r:.60}.")
            is_numeric = column.dtype.kind != "U" and not is_text
            mask &= _match_number(column, float(value)) if is_numeric else column == value
            if not mask.any():
                raise InputError(f"`{name}` must be one of {np.unique(column)[:8].tolist()}, but is {value!r}.")
        return mask

    def _resolve_selection(self, name: str, value: object) -> tuple[dict[str, str | float], np.ndarray]:
        """Validate the argument `name` of `compare`, and return its labels and the mask of its rows."""
        if isinstance(value, Table):
            if value.settings != self.settings:
                raise InputError(
                    f"`{name}` must be a selection from this table, but is from another study. Run both sides in one "
                    "study, so that they share their starts and their reference."
                )
            keys, mask = group_rows(value.columns, self.labels), np.zeros(len(self), bool)
            for key, rows in group_rows(self.columns, self.labels).items():
                mask[rows] = key in keys
            if not mask.any():
                raise InputError(f"`{name}` must be a selection from this table, but has none of its rows.")
            return {label: value[label][0].item() for label in self.labels if len(set(value[label])) == 1}, mask
        if isinstance(value, Network):
            labels = [label for label, network in self.networks.items() if eqx.tree_equal(network, value)]
            if not labels:
                raise InputError(f"`{name}` must be one of the networks {list(self.networks)}, but equals none.")
            value = labels[0]
        if isinstance(value, str):
            value = {"network": value}
        if not isinstance(value, Mapping):
            expected = "a network's name, a network, a dict of labels or a result of `where`"
            raise InputError(f"`{name}` must be {expected}, but has type {type(value).__name__}.")
        for label in value:
            check_choice("label", label, self.labels)
        return dict(value), self._match_rows(value)


def _match_number(column: np.ndarray, number: float) -> np.ndarray:
    """Return the mask of the elements that equal `number` up to rounding. Two integers must be equal."""
    nearest = find_grid_value(column if number.is_integer() else column.astype(float), number)
    return np.zeros(len(column), bool) if nearest is None else np.isclose(column, nearest, 1e-12, 0)
