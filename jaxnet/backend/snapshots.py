"""A digest of all Python state that a function can read. A trace stays valid while its digest is unchanged."""

# ruff: noqa: SIM905, since a list would take a line for each name

import dis
import functools
import hashlib
import pickle
import sys
import types
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxnet.backend.internals import Tracer

# The functions of these packages depend only on their arguments and closures, except those in _IMPURE_NAMES.
_PURE_PACKAGES = frozenset(
    """_functools _operator abc builtins cmath collections copyreg dataclasses enum equinox functools itertools jax
    jaxlib jaxnet jaxtyping math ml_dtypes numpy operator optax types typing""".split()
)
_IMPURE_NAMES = frozenset(
    """__import__ attrgetter eval exec fromfile fromregex genfromtxt getattr globals input load loadtxt memmap open
    tree_deserialise_leaves vars""".split()
)
_DEFAULT_CLASS_MODULES = ("abc", "builtins", "types")  # `__module__` of a class from `type()` or `exec`
_HEAP_TYPE_FLAG = 1 << 9
_MAX_OBJECT_COUNT = 2000  # for more objects, retracing is about as fast


class Snapshot(NamedTuple):
    """A hash of the state that is reachable from an object."""

    digest: bytes | None  # SHA-256, or None if some of the state cannot be inspected, such as a file or the clock
    is_constant: bool = False  # whether only library code and immutable values are reachable, so `digest` cannot change
    references: tuple[object, ...] = ()  # the objects whose addresses are in `digest`, held so that those stay unique


def take_snapshot(root: object) -> Snapshot:
    """Hash the code and data that are reachable from `root`."""
    digest = hashlib.sha256()
    pickler = _StatePickler(digest.update)
    try:
        pickler.dump(root)
        pickler.dump_module_attributes()
    except Exception:  # a custom `__reduce__` may raise any exception
        return Snapshot(None)
    return Snapshot(digest.digest(), pickler.is_constant, tuple(pickler.references))


class _StatePickler(pickle.Pickler):
    """Pickles functions and classes by value, with the globals and closures they read. The output is only hashed."""

    def __init__(self, write: Callable[[bytes], None]) -> None:
        super().__init__(types.SimpleNamespace(write=write), protocol=5)
        self.is_constant = True
        self.references: list[object] = []
        self._modules: list[types.ModuleType] = []
        self._names: set[str] = set()

    def dump_module_attributes(self) -> None:
        """Dump each attribute of a reachable module whose name occurs in any reachable code."""
        dumped: set[tuple[int, str]] = set()
        while pending := [
            (module, name)
            for module in self._modules
            for name in sorted(self._names & vars(module).keys())
            if (id(module), name) not in dumped
        ]:
            dumped.update((id(module), name) for module, name in pending)
            self.dump([(name, vars(module)[name]) for module, name in pending])
        if names := self._names & _IMPURE_NAMES:  # `dir` also lists what a module imports lazily
            _check_pure_names({name for module in self._modules for name in names & {*dir(module)}})

    def reducer_override(self, value: object) -> object:  # type: ignore[override]
        """Pickle immutable code and JAX arrays by address, and other objects as `_get_state` represents them."""
        if value is int:
            return NotImplemented  # `int` is the placeholder constructor of the reductions below
        self.references.append(value)
        if len(self.references) > _MAX_OBJECT_COUNT or isinstance(value, Tracer | jax.Ref):
            raise pickle.PicklingError("The state has too many objects, or contains a tracer or a `jax.Ref`.")
        if isinstance(value, jax.Array | types.CodeType):
            return int, (id(value),)
        if _is_library_definition(value):
            _check_pure_names({value.__name__})  # type: ignore[attr-defined]
            return int, (id(value),)
        if callable(value) or isinstance(value, np.ndarray):
            self.is_constant = False
        state = self._get_state(value)
        return state if state is NotImplemented else (int, (), state)

    def _get_state(self, value: object) -> object:
        """Return the state to pickle for `value`, or `NotImplemented` to use its `__reduce_ex__`."""
        match value:
            case types.FunctionType():
                cells = [cell.cell_contents for cell in value.__closure__ or ()]
                defaults = value.__defaults__, value.__kwdefaults__
                return value.__code__, cells, defaults, vars(value), self._get_globals(value)
            case type():
                members = [item for item in vars(value).items() if not _is_class_metadata(*item)]
                return id(value), value.__bases__, members
            case types.ModuleType() if _is_pure_module(value.__name__) or "__getattr__" not in vars(value):
                self._modules.append(value)
                return value.__name__
            case types.MethodType():
                return value.__func__, value.__self__
            case property():
                return (value.fget,)
            case classmethod() | staticmethod():
                return (value.__func__,)
            case jax.stages.Wrapped():
                return id(value), value.__wrapped__  # type: ignore[attr-defined]
            case _ if callable(value) and isinstance(value.__reduce_ex__(5), str):
                raise pickle.PicklingError("Compiled code cannot be inspected.")
            case _ if not _is_library_definition(type(value)):  # a custom `__reduce__` may omit attributes
                return type(value), value.__reduce_ex__(5), object.__getstate__(value)
        return NotImplemented

    def _get_globals(self, function: types.FunctionType) -> list[tuple[str, object]]:
        """Return the global variables that a user's `function` reads, and record the names in its code."""
        if _is_pure_module(function.__globals__.get("__name__")):
            return []
        global_names, names = _get_names(function.__code__)
        _check_pure_names(global_names - function.__globals__.keys())
        self._names |= names
        return [(name, function.__globals__[name]) for name in sorted(global_names & function.__globals__.keys())]


def _check_pure_names(names: set[str]) -> None:
    """Raise a `PicklingError` if `names` contains one of `_IMPURE_NAMES`."""
    if names & _IMPURE_NAMES:
        raise pickle.PicklingError("The code may read a file, or look up a variable by a computed name.")


@functools.lru_cache(maxsize=4096)
def _get_names(code: types.CodeType) -> tuple[set[str], set[str]]:
    """Return the global names, and all names including attributes, that `code` and its nested functions use."""
    global_names, names = set(), set(code.co_names)
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            global_names.add(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            global_names.add("__import__")
        elif instruction.opname == "LOAD_ATTR" and instruction.argval == "__dict__":
            global_names.add("vars")
    nested_code = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    for inner_globals, inner_names in map(_get_names, nested_code):
        global_names, names = global_names | inner_globals, names | inner_names
    return global_names, names


def _is_pure_module(module_name: object) -> bool:
    if not isinstance(module_name, str) or module_name.startswith("numpy.random"):
        return False
    return module_name.partition(".")[0] in _PURE_PACKAGES


def _is_library_definition(value: object) -> bool:
    """Return whether `value` is a class or a top-level function of one of `_PURE_PACKAGES`."""
    if not (callable(value) and _is_pure_module(module_name := getattr(value, "__module__", ""))):
        return False
    if isinstance(value, type) and not (module_name in _DEFAULT_CLASS_MODULES and value.__flags__ & _HEAP_TYPE_FLAG):
        return True
    return vars(sys.modules[module_name]).get(getattr(value, "__name__", "")) is value


def _is_class_metadata(name: str, member: object) -> bool:
    """Return whether the class attribute `name` is one that Python or `dataclasses` generates."""
    if isinstance(member, types.GetSetDescriptorType | types.MemberDescriptorType):
        return True
    is_method = callable(member) or hasattr(type(member), "__get__")
    return name in ("_abc_impl", "__annotate_func__", "__repr__") or (name.startswith("__") and not is_method)
