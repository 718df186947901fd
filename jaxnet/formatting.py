"""Formatting of values and users' text for summaries and error messages."""


def format_value(value: float) -> str:
    """Format an integer value in full, and any other value to nine significant digits."""
    return f"{value:.0f}" if float(value).is_integer() and abs(value) < 2**53 else f"{value:.9g}"


def format_name(name: str) -> str:
    """Put a parameter name in backticks. Return any other text, such as "A solution", unchanged."""
    return f"`{name}`" if name.isidentifier() else name


def escape_control_characters(text: str) -> str:
    """Replace non-printable characters with escape sequences, so that a terminal cannot interpret them."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
