"""A congestion control's file, made ready for the core: the addresses of its hooks, and its records.

The package's own are compiled with the core. A user's stays Python, and the core calls back into it.
"""

import ctypes
import functools
import inspect
import linecache
import math
import traceback
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from fabricsim.packet.core import dcqcn, hooks, nscc, state
from fabricsim.packet.core.records import HOOK, record
from fabricsim.packet.native.loader import address_of, is_interpreted
from fabricsim.spec.congestion import ControlFile
from fabricsim.spec.errors import InputError, suggest

BUILT_IN = {"dcqcn": dcqcn, "nscc": nscc}

Hook = Callable[[Any, Any, Any], None]


@dataclass(frozen=True, eq=False)
class Control:
    name: str
    hooks: dict[str, Hook]
    flow: Any
    path: Any
    # The values that the file's `Flow` and `Path` give their fields.
    flow_defaults: dict[str, float]
    settings: dict[str, float]
    is_built_in: bool


def _failure(name: str, error: BaseException) -> InputError:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == name]
    line = error.lineno if isinstance(error, SyntaxError) else lines[-1] if lines else None
    reason = error.msg if isinstance(error, SyntaxError) else error
    fix = "; declare it in the file's class Flow or Path" if isinstance(error, AttributeError) else ""
    return InputError(f"{name}{f':{line}' if line else ''}: {type(error).__name__}: {reason}{fix}")


def _record_of(module: ModuleType, base: Any) -> tuple[Any, dict[str, float]]:
    """The file's class of this name as a record that extends `base`, and the values that it gives."""
    own = getattr(module, base.__name__, base)
    if isinstance(own, type) and issubclass(own, ctypes.Structure):
        return own, dict(getattr(own, "_defaults_", {}))
    fields = typing.get_type_hints(own, vars(module))
    given = {name: value for name, value in vars(own).items() if not name.startswith("__")}
    for name in fields | given:
        if fields.get(name, getattr(base, name, None) and float) not in (int, float):
            fix = f"declare it as '{name}: float' or '{name}: int'"
            raise InputError(f"{module.__name__}: {base.__name__}.{name}: must be a number; {fix}")
    added = {name: kind for name, kind in fields.items() if not hasattr(base, name)}
    return record(type(base.__name__, (base,), {"__annotations__": added})), given


def _control_of(module: ModuleType, is_built_in: bool) -> Control:
    found = {name: getattr(module, name) for name in hooks.NAMES if hasattr(module, name)}
    for name in vars(module):
        if name.startswith("on_") and name not in found:
            raise InputError(f"{module.__name__}: {name}: no such hook; {suggest(name, hooks.NAMES)}")
    if not found:
        raise InputError(f"{module.__name__}: has no hook; define one of {', '.join(hooks.NAMES)}")
    for name, hook in found.items():
        if not inspect.isfunction(hook) or len(inspect.signature(hook).parameters) != 3:
            raise InputError(f"{module.__name__}: {name}: define it as 'def {name}(flow, path, feedback)'")
    (flow, flow_defaults), (path, settings) = _record_of(module, hooks.Flow), _record_of(module, hooks.Path)
    return Control(module.__name__, found, flow, path, flow_defaults, settings, is_built_in)


@functools.cache
def built_in(kind: str) -> Control:
    return _control_of(BUILT_IN[kind], is_built_in=True)


def load_control(file: ControlFile) -> Control:
    """Runs the file."""
    module = ModuleType(file.path)
    linecache.checkcache(file.path)
    try:
        exec(compile(file.source, file.path, "exec", dont_inherit=True), vars(module))
        return _control_of(module, is_built_in=False)
    except InputError:
        raise
    except Exception as error:
        raise _failure(file.path, error) from error


def path_record(control: Control, values: Mapping[str, float]) -> Any:
    """Raises ValueError for a setting that the control does not have, or that is not whole where it must be."""
    path, kinds = control.path(), dict(control.path._fields_)
    for name, value in values.items():
        if name not in kinds:
            raise ValueError(f"{control.name} has no setting '{name}'; {suggest(name, control.settings or kinds)}")
        whole = kinds[name] is not ctypes.c_double
        if whole and value != int(value):
            raise ValueError(f"{name} is an int in {control.name}; give a whole number, not {value}")
        setattr(path, name, int(value) if whole else value)
    return path


class BoundHooks:
    """One run's entries to its controls. An error in a hook stops the core, and is kept for `failure`."""

    def __init__(self, core: state.Core) -> None:
        self._core, self._callbacks = core, list[Any]()
        self.failure: BaseException | None = None

    def bind(self, control: Control, into: hooks.Hooks) -> None:
        wanted: dict[str, Hook | None] = {"start": None} if control.flow_defaults else {}
        for name, hook in (wanted | control.hooks).items():
            if control.is_built_in and not is_interpreted():
                setattr(into, name, address_of(entry_name(control.name, name)))
                continue
            self._callbacks.append(HOOK(functools.partial(self._call, control, name, hook)))
            setattr(into, name, ctypes.cast(self._callbacks[-1], ctypes.c_void_p).value)

    def _call(self, control: Control, name: str, hook: Hook | None, *addresses: int) -> None:
        flow, path = control.flow.from_address(addresses[0]), control.path.from_address(addresses[1])
        try:
            for field, value in control.flow_defaults.items() if name == "start" else ():
                setattr(flow, field, value)
            if hook:
                hook(flow, path, self._core.feedback)
            if not (0 <= flow.window_bytes < math.inf and (flow.rate_Bps == 0 or 1000 <= flow.rate_Bps < math.inf)):
                left = f"window_bytes = {flow.window_bytes:g} and rate_Bps = {flow.rate_Bps:g}"
                raise ValueError(f"{name} left {left}; a window must not be negative, nor a rate below 1000 but 0")
        except BaseException as error:
            flow.rate_Bps = 0
            self._core.status = state.HOOK_FAILED
            self.failure = self.failure or (_failure(control.name, error) if isinstance(error, Exception) else error)


def entry_name(module_name: str, hook_name: str) -> str:
    return f"{module_name.rpartition('.')[2]}_{hook_name}"
