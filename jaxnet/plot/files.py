"""Writing a plot to an image file, without a display."""

import io
import os
from collections.abc import Callable
from pathlib import Path

from matplotlib.figure import Figure

from jaxnet.io import atomic
from jaxnet.validation import InputError, check_choice

_FORMATS = (".png", ".svg", ".pdf", ".eps", ".jpg", ".jpeg", ".tif", ".tiff", ".webp")


def check_destination(path: Path) -> None:
    """Raise an `InputError` if an image cannot be written to `path`. Call it before the computation."""
    check_choice("image format", path.suffix.lower(), _FORMATS)
    target = atomic.resolve_destination(path)
    if target.exists() and not os.access(target, os.W_OK):
        raise InputError(f"The image file {path} is read-only. Choose another path.")


def save_plot(plot: Callable[..., object], subject: object, path: Path) -> None:
    """Draw `plot(subject, ax=...)`, and write it atomically in the format that the suffix of `path` names."""
    figure = Figure(layout="constrained")
    plot(subject, ax=figure.subplots())
    content = io.BytesIO()
    figure.savefig(content, format=path.suffix[1:].lower(), dpi=150)
    atomic.write_bytes(path, content.getvalue(), overwrite=True)
