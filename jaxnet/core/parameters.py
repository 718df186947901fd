"""Declaration, validation and replacement by name of the settings of nested Equinox modules.

A setting is any field of a module or of its submodules. A parameter is a numeric setting, stored as an array leaf.
"""

import copy
import dataclasses
import inspect
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, Self

import equinox as eqx
import numpy as np
from jaxtyping import PyTree

from jaxnet.core.arrays import as_inexact_array, as_real_array, is_complex, is_inexact, is_traced
from jaxnet.core.capabilities import HasImpliedSettings
from jaxnet.core.module import Module
from jaxnet.core.schedules import FunctionSchedule, PowerOfN, Schedule
from jaxnet.validation import InputError, raise_unknown_name

# An array, or a module with array leaves, such as a `Schedule`. `as_parameter` converts numbers and functions.
type Parameter = PyTree
type FieldPath = tuple[str, ...]


class ValueRange(NamedTuple):
    """A closed interval of valid parameter values. `description` completes the phrase "must be"."""

    low: float
    high: float
    description: str


_MAX_FLOAT = float(np.finfo(np.float64).max)
FINITE = ValueRange(-_MAX_FLOAT, _MAX_FLOAT, "finite")
EITHER_SIGN = FINITE._replace(description="finite, with either sign")  # `tune` keeps the sign of a FINITE parameter
POSITIVE = ValueRange(math.ulp(0), _MAX_FLOAT, "positive and finite")
POSITIVE_OR_INFINITE = ValueRange(math.ulp(0), math.inf, "positive")
NON_NEGATIVE = ValueRange(0, _MAX_FLOAT, "finite and at least 0")
FRACTION = ValueRange(0, 1, "between 0 and 1")


def parameter(
    default: Parameter = dataclasses.MISSING, within: ValueRange = FINITE, *, array: bool = False
) -> Parameter:
    """Declare a numeric field of a network, an energy or an activation.

    The field accepts a number, a `Schedule`, or a JAX function of the elapsed fraction of the run, with values in the
    range `within`. It is required if `default` is omitted. It also accepts an array if `array` is set, or if `default`
    is an array or is omitted.

    It accepts complex values if `default` is a complex number, or if the field is annotated as `complex`.
    """
    array = array or default is dataclasses.MISSING or np.ndim(default) > 0
    return eqx.field(default=default, converter=as_parameter, metadata={"within": within, "array": array})


def as_parameter(value: object) -> Parameter:
    """Convert numbers to a double-precision array, and a function to a `Schedule`. Keep a module or None."""
    if isinstance(value, eqx.Module | None):
        return value
    if callable(value):
        return FunctionSchedule(value)
    try:
        return as_inexact_array("A parameter", value)
    except InputError:
        return value  # `__check_init__` raises the error, with the name of the field


class Parameterized(Module):
    """A module whose settings, including those of its submodules, can be read and replaced by name."""

    def __check_init__(self) -> None:
        for field in dataclasses.fields(self):
            if "within" in field.metadata and not (field.default is None and getattr(self, field.name) is None):
                value = getattr(self, field.name)
                for part in (value.real, value.imag) if is_complex(value) and _accepts_complex(field) else (value,):
                    _check_range(field.name, part, field.metadata["within"], field.metadata["array"])

    def __repr__(self) -> str:
        return _format_setting(self)

    def settings(self) -> dict[str, PyTree]:
        """Return all settings, keyed as `replace` accepts them: by field name, or by dotted path if it is ambiguous."""
        return {name: _get_at_path(self, path) for name, path in _get_paths_by_name(self).items()}

    def replace(self, **changes: object) -> Self:
        """Return a validated copy with the named settings changed, as in `network.replace(D=6, lam=0.7)`."""
        if not changes:
            return self
        # Submodules are replaced first, so that the same call can set the parameters of a new activation.
        current = {name: _get_at_path(self, path) for name, path in _get_paths_by_name(self).items() if name in changes}
        submodules = {name for name, value in current.items() if _is_submodule(value) or inspect.isfunction(value)}
        submodules |= {name for name in current if _is_submodule(changes[name])}
        for name in sorted(changes, key=lambda name: name not in submodules):
            self = _replace_at_path(self, get_setting_path(self, name), changes[name])
        return self


def get_setting_path(module: eqx.Module, name: str) -> FieldPath:
    """Return the field names that lead to the setting `name`, which is an unambiguous field name or a dotted path."""
    paths = _get_paths_by_name(module)
    for key, path in paths.items():
        if name in (key, ".".join(path)):
            return path
    if candidates := [key for key, path in paths.items() if path[-1] == name]:
        raise InputError(f"Several parameters are named {name!r}. Use one of these paths: {', '.join(candidates)}.")
    raise_unknown_name("parameter", name, paths)


def get_setting(module: eqx.Module, name: str) -> PyTree:
    return _get_at_path(module, get_setting_path(module, name))


def get_setting_owner(module: eqx.Module, name: str) -> eqx.Module:
    """Return `module`, or its submodule that has the setting `name` as a field."""
    return _get_at_path(module, get_setting_path(module, name)[:-1])


def is_numeric_setting(module: eqx.Module, name: str) -> bool:
    """Return whether the setting `name` can take any real value without changing the pytree structure of `module`."""
    path = get_setting_path(module, name)
    field, value = _get_field(module, path), _get_at_path(module, path)
    is_declared_numeric = "within" in field.metadata or "float" in str(field.type).lower() or _accepts_complex(field)
    return not is_static_setting(module, name) and (is_declared_numeric or is_inexact(value))


def is_static_setting(module: eqx.Module, name: str) -> bool:
    return bool(_get_field(module, get_setting_path(module, name)).metadata.get("static"))


def get_setting_range(module: eqx.Module, name: str) -> ValueRange:
    """Return the range that the setting `name` declares, or `FINITE`."""
    return _get_field(module, get_setting_path(module, name)).metadata.get("within", FINITE)


def replace_leaves[Module: eqx.Module](module: Module, values: Mapping[str, PyTree]) -> Module:
    """Replace the named settings without validation, so that `values` may be traced or have a restart axis.

    A submodule in `values` may have None in place of some leaves, which then keep their current values.
    """
    paths = [get_setting_path(module, name) for name in values]
    replacements = [
        eqx.combine(value, _get_at_path(module, path)) if _is_submodule(value) else value
        for value, path in zip(values.values(), paths, strict=True)
    ]
    return eqx.tree_at(lambda module: [_get_at_path(module, path) for path in paths], module, replacements)


def fill_implied_settings[Module: Parameterized](module: Module, names: Iterable[str]) -> Module:
    """Return `module` with a number in place of None for each setting in `names` whose owner defines an equivalent."""
    for name in names:
        path, owner = get_setting_path(module, name), get_setting_owner(module, name)
        if isinstance(owner, HasImpliedSettings) and path[-1] in (implied := owner.get_implied_settings()):
            module = _replace_at_path(module, path, implied[path[-1]])
    return module


def convert_float_fields(module: PyTree) -> PyTree:
    """Convert the int in a field such as `slope: float = 200` to float. An int is static and has no gradient."""
    for field in dataclasses.fields(module) if isinstance(module, eqx.Module) else ():
        if field.type in (float, "float") and type(value := getattr(module, field.name)) is int:
            module = copy.copy(module)
            object.__setattr__(module, field.name, float(value))
    return module


def _format_setting(value: PyTree) -> str:
    """Format like Equinox, but show the values of scalar arrays, not their types, and omit fields that are None."""
    if isinstance(value, eqx.Module):
        fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value) if field.repr}
        arguments = [f"{name}={_format_setting(item)}" for name, item in fields.items() if item is not None]
        return f"{type(value).__name__}({', '.join(arguments)})"
    is_concrete_scalar = eqx.is_array(value) and not (value.ndim or is_traced(value))
    return repr(value.item()) if is_concrete_scalar else eqx.tree_pformat(value)


def _is_submodule(value: object) -> bool:
    return isinstance(value, eqx.Module) and not isinstance(value, Schedule)


def _accepts_complex(field: dataclasses.Field[object]) -> bool:
    return "complex" in str(field.type).lower() or is_complex(field.default)


def _check_range(name: str, value: Parameter, within: ValueRange, allow_array: bool) -> None:
    """Raise an `InputError` unless the parameter `value`, or each extreme of a schedule, is real and `within` range."""
    if isinstance(value, PowerOfN):
        # Scaling preserves only the sign, and a flow's time must not depend on the problem.
        if 0 < within.high < _MAX_FLOAT or name == "dt":
            raise InputError(f"`{name}` must be a number or a schedule, but is {_format_setting(value):.80}.")
        _check_range(f"{name}.power", value.power, FINITE, allow_array=False)
        value = value.factor
    if _is_submodule(value) or is_traced(value):
        return
    for extreme in value.extremes() if isinstance(value, Schedule) else [value]:
        array = as_real_array(name, extreme)
        if array.ndim and not allow_array and not isinstance(value, Schedule):
            hint = "To vary it over the run, use jn.Piecewise(values)."
            raise InputError(f"`{name}` must be a scalar, but has shape {array.shape}. {hint}")
        if not np.all((array >= within.low) & (array <= within.high)):
            raise InputError(f"`{name}` must be {within.description}, but is {array}.")


def _iterate_paths(module: eqx.Module) -> Iterator[FieldPath]:
    """Yield the path of every field of `module` and of its submodules, depth first."""
    for field in dataclasses.fields(module):
        yield (field.name,)
        if _is_submodule(value := getattr(module, field.name)):
            yield from ((field.name, *path) for path in _iterate_paths(value))


def _get_paths_by_name(module: eqx.Module) -> dict[str, FieldPath]:
    """Key each setting's path by its field name, or by the dotted path if several settings have that name."""
    paths = list(_iterate_paths(module))
    names = [path[-1] for path in paths]
    return {path[-1] if names.count(path[-1]) == 1 else ".".join(path): path for path in paths}


def _get_at_path(module: eqx.Module, path: FieldPath) -> PyTree:
    return _get_at_path(getattr(module, path[0]), path[1:]) if path else module


def _get_field(module: eqx.Module, path: FieldPath) -> dataclasses.Field[object]:
    return _get_at_path(module, path[:-1]).__dataclass_fields__[path[-1]]


def _replace_at_path[Module: eqx.Module](module: Module, path: FieldPath, value: object) -> Module:
    """Return a copy of `module` with `value` at `path`, after the field's converter and every `__check_init__`."""
    name = path[0]
    if len(path) > 1:
        value = _replace_at_path(getattr(module, name), path[1:], value)
    elif converter := _get_field(module, path).metadata.get("converter"):
        value = converter(value)
    elif is_inexact(current := getattr(module, name)) or isinstance(current, Schedule):
        value = as_parameter(value)  # a float field that was not declared with `parameter`
    # `dataclasses.replace` would fail for a user's module with a custom `__init__`.
    result = copy.copy(module)
    object.__setattr__(result, name, value)
    for cls in type(result).__mro__:
        if check_init := vars(cls).get("__check_init__"):
            check_init(result)
    return result


def declares_flag(module: Parameterized, flag: str) -> bool:
    """Return whether the class of `module` sets `flag` itself, not by inheritance."""
    return flag in vars(type(module)) and getattr(module, flag)
