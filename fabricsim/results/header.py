"""The keys that open every result's JSON: its format, its kind, and the release that made it."""

from dataclasses import dataclass, field
from typing import Any

from fabricsim.release import VERSION

FORMAT = 1
HEADER_KEYS = ("format", "kind", "version")
# The only release whose results name neither their kind nor their version.
_FIRST_RELEASE = "0.1.0"


def installed_version() -> str:
    return VERSION


def header(kind: str, version: str | None = None) -> dict[str, Any]:
    """`kind` is the command that gives this result. A result that was loaded keeps its own `version`."""
    return {"format": FORMAT, "kind": kind, "version": version or installed_version()}


@dataclass(frozen=True, eq=False, repr=False)
class Interruptible:
    """A study's result, of which Ctrl-C may leave a part."""

    partial: bool = field(default=False, kw_only=True)

    def marked(self, data: dict[str, Any]) -> dict[str, Any]:
        """Its JSON, in which only a partial result has that key."""
        return {key: value for key, value in data.items() if key != "partial"} | (
            {"partial": True} if self.partial else {}
        )


def version_of(data: dict[str, Any]) -> str:
    return str(data.get("version", _FIRST_RELEASE))


def stored_fields(cls: Any, data: dict[str, Any], skip: tuple[str, ...] = (), **parsed: Any) -> dict[str, Any]:
    """The value in a result's JSON of each field of the dataclass `cls`, or its value in `parsed`."""
    data = {"partial": False} | data | {"version": version_of(data)} | parsed
    return {name: data[name] for name in cls.__dataclass_fields__ if name not in skip}
