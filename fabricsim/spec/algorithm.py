"""The `algorithm` key of a workload: a built-in's name, or a generator function that was passed from Python."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import ValidatorFunctionWrapHandler, WrapValidator

from fabricsim.spec.base import KeyProblem
from fabricsim.spec.errors import suggest
from fabricsim.spec.library import ALGORITHMS, OPERATIONS, AlgorithmName

_KEYS = ("function", "name", "operations", "protocol", "pipelined")
# A transfer between two ranks leaves an algorithm nothing to decide.
_OPERATIONS = tuple(name for name in OPERATIONS if name != "send_recv")


@dataclass(frozen=True, eq=False)
class CustomAlgorithm:
    """A user's algorithm. A file cannot name one, and so cannot run code."""

    function: Callable[..., Any]
    name: str
    operations: tuple[str, ...]
    # The library's protocol whose costs it pays. None takes the quickest.
    protocol: str | None
    pipelined: bool
    # Nothing can tell whether a function, or what it calls, has changed since an earlier run. So no two of these
    # are equal, in memory or in a key made from `repr`. Packet runs are cached by their messages, and stay warm.
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __str__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the token, so that a study recognises a point that it has run."""
        return CustomAlgorithm, (self.function, self.name, self.operations, self.protocol, self.pipelined)


def parse_custom(value: Any) -> CustomAlgorithm:
    """From a function, or from a mapping that holds one. Raises KeyProblem."""
    keys = value if isinstance(value, dict) else {"function": value}
    for key in keys:
        if key not in _KEYS:
            raise KeyProblem(str(key), f"unknown key; {suggest(key, _KEYS)}")
    function = keys.get("function")
    if not callable(function):
        raise KeyProblem("function", "must be a generator function, passed from Python; see docs/collectives.md")
    name, protocol = keys.get("name", getattr(function, "__name__", "custom")), keys.get("protocol")
    if not isinstance(name, str) or not name:
        raise KeyProblem("name", f"must be text, not {name!r}")
    if name in ("auto", *ALGORITHMS):
        name = f"custom-{name}"
    if not isinstance(protocol, str | None):
        raise KeyProblem("protocol", f"must be the name of one of the library's protocols, not {protocol!r}")
    operations = keys.get("operations", "all_reduce")
    operations = tuple(operations) if isinstance(operations, list | tuple) and operations else (operations,)
    for operation in operations:
        if operation not in _OPERATIONS:
            raise KeyProblem("operations", f"'{operation}' is not a choice; {suggest(operation, _OPERATIONS)}")
    if not isinstance(pipelined := keys.get("pipelined", False), bool):
        raise KeyProblem("pipelined", f"must be True or False, not {pipelined!r}")
    return CustomAlgorithm(function, name, operations, protocol, pipelined)


def _name_or_custom(value: Any, as_name: ValidatorFunctionWrapHandler) -> Any:
    if isinstance(value, CustomAlgorithm):
        return value
    return parse_custom(value) if callable(value) or isinstance(value, dict) else as_name(value)


if TYPE_CHECKING:
    RequestedAlgorithm = str | CustomAlgorithm
else:
    # The JSON Schema and the error messages describe files, which can give only a name.
    RequestedAlgorithm = Annotated[AlgorithmName, WrapValidator(_name_or_custom)]
