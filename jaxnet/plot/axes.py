"""Colors, labels and argument checks that all plots share."""

import itertools
from collections.abc import Callable, Iterator

from matplotlib.axes import Axes
from matplotlib.ticker import Formatter, LogLocator, NullFormatter

from jaxnet.formatting import escape_control_characters
from jaxnet.validation import InputError

LINE_COLOR, ACCENT_COLOR, MUTED_COLOR = "#1f6fb2", "#d1495b", "#9db4c8"


def prepare_axes(ax: Axes | None, title: str, projection: str | None = None) -> Axes:
    """Return `ax`, or the axes of a new figure if it is None, with `title` set as literal text."""
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.figure(layout="constrained").add_subplot(projection=projection)
    _set_literal_text(ax.set_title, title)
    return ax


def label_axes(ax: Axes, x_label: str, y_label: str) -> None:
    _set_literal_text(ax.set_xlabel, x_label)
    _set_literal_text(ax.set_ylabel, y_label)


def _set_literal_text(set_text: Callable[..., object], text: str) -> None:
    """Call `set_text` without TeX or mathtext. `parse_math` persists after the text, so it is set only if needed."""
    set_text(escape_control_characters(text), usetex=False, **({"parse_math": False} if "$" in text else {}))


def format_tick(value: float, position: int | None = None) -> str:
    return Formatter.fix_minus(f"{value:.3g}")


def set_log_scale(ax: Axes, axis_name: str) -> None:
    """Make the "x" or "y" axis logarithmic, with plain numbers at 1, 2 and 5 if it spans few decades."""
    ax.set(**{f"{axis_name}scale": "log"})
    axis = getattr(ax, f"{axis_name}axis")
    low, high = axis.get_data_interval()
    if 0 < low < high < 1000 * low:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter(lambda value, _: f"{value:g}")
        axis.set_minor_formatter(NullFormatter())


def cycle_colors() -> Iterator[str]:
    return itertools.cycle([LINE_COLOR, ACCENT_COLOR, "#2a9d6f", "#e09f1f", "#7b5ea7", "#555555"])


def check_result_type(name: str, value: object, expected_type: type, producer: str) -> None:
    """Raise an `InputError` unless the argument `name` has the type that the function `producer` returns."""
    if not isinstance(value, expected_type):
        raise InputError(f"`{name}` must be the result of {producer}, but has type {type(value).__name__}.")
