"""A Griffe extension that gives the API reference the constructors that Equinox generates from a module's fields."""

import inspect
import pkgutil
from collections.abc import Iterator

import equinox as eqx
import griffe

import jaxnet


class EquinoxSignatures(griffe.Extension):
    def on_class(self, *, cls: griffe.Class, **_: object) -> None:
        if cls.name not in {*jaxnet.__all__, *jaxnet.convex.__all__} or "__init__" in cls.members:
            return
        runtime_class = pkgutil.resolve_name(cls.path)
        if issubclass(runtime_class, eqx.Module) and not inspect.isabstract(runtime_class):
            inherited = cls.all_members.get("__init__")
            parameters = inherited.parameters if inherited else griffe.Parameters(*read_parameters(cls, runtime_class))
            cls.set_member("__init__", griffe.Function("__init__", parameters=parameters))


def read_parameters(cls: griffe.Class, runtime_class: type) -> Iterator[griffe.Parameter]:
    """Yield the constructor's parameters, with the annotations of the fields and the run-time defaults."""
    for name, parameter in inspect.signature(runtime_class.__init__).parameters.items():
        field = cls.all_members.get(name)
        kind = griffe.ParameterKind[parameter.kind.name.lower()]
        default = repr(parameter.default) if isinstance(parameter.default, float | int | str | None) else "..."
        default = None if parameter.default is parameter.empty else default
        yield griffe.Parameter(name, annotation=None if field is None else field.annotation, kind=kind, default=default)
