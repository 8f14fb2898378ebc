"""Streaming JSON of any size, within limits on nesting and on the size of one value."""

import re
from collections.abc import Container, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ijson

from fabricsim.files.content import text_chunks
from fabricsim.files.json_files import Nesting
from fabricsim.spec.errors import InputError

MAX_STREAM_BYTES = 8 * 2**30
MAX_ITEM_BYTES = 8 * 2**20
ROCPROF_KEY = "rocprofiler-sdk-tool"

# The profiler writes these bare where it divides by zero, though JSON has no such numbers.
_NOT_FINITE = re.compile(rb'": ?-?(?:inf|nan|Infinity|NaN)(?=\s*[,}])')
_DIGITS_ALIKE, _LONGEST_NUMBER = bytes.maketrans(b"123456789", b"0" * 9), b"0" * 640


class JsonStream:
    """A JSON file, read once for each call. The parser itself has no limits, so they are kept here."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._unused_bytes = 0
        # For each watched key, the text from its last mention on.
        self._mentioned: dict[str, bytes] = {}

    def items(self, prefix: str, watch: tuple[str, ...] = ()) -> Iterator[Any]:
        """The values at an ijson prefix. `top_level` then spares a second pass for the keys in `watch`."""
        self._mentioned |= dict.fromkeys(watch, b"")
        for item in self._parse(ijson.items, prefix):
            self._unused_bytes = 0
            yield item

    def head(self) -> tuple[dict[str, Any], str | None]:
        """The top-level keys before the first long list, and that list's key ('' if the file is the list)."""
        builder = ijson.ObjectBuilder()
        for prefix, event, value in self._parse(ijson.parse):
            if event == "start_array" and prefix in ("", "traceEvents", "workload_graph", "nodes", "programs"):
                return builder.value if prefix else {}, prefix
            if (prefix, value) == ("", ROCPROF_KEY):
                return {}, ROCPROF_KEY
            builder.event(event, value)
            if not prefix and event not in ("map_key", "start_map"):
                break
        found = getattr(builder, "value", None)
        return found if isinstance(found, dict) else {}, None

    def top_level(self, key: str) -> Any:
        """A key that may come after the long list."""
        return next(self._parse(ijson.items, key, skips=True), None) if self._mentioned[key] else None

    def last_number(self, key: str) -> int | None:
        """The whole number that a watched key last had, without another pass."""
        match = re.match(rb'\w+"\s*:\s*"?(\d+)', self._mentioned[key])
        return int(match[1]) if match else None

    def picked(self, prefixes: Container[str], counted: str) -> Iterator[tuple[int, str, Any]]:
        """The objects at any of these prefixes, in one pass, each after how many at `counted` have ended before it."""
        ended, inside, builder = 0, None, ijson.ObjectBuilder()
        for prefix, event, value in self._parse(ijson.parse):
            if inside is None:
                self._unused_bytes = 0
                if event != "start_map" or prefix not in prefixes:
                    ended += event == "end_map" and prefix == counted
                    continue
                inside, builder = prefix, ijson.ObjectBuilder()
            builder.event(event, value)
            if event == "end_map" and prefix == inside:
                yield ended, prefix, builder.value
                inside = None

    def _parse(self, parser: Any, *arguments: str, skips: bool = False) -> Iterator[Any]:
        pieces = self._pieces()
        self._unused_bytes = 0

        def read(size: int) -> bytes:
            # The parser reads nothing first, to learn the type. It takes pieces of any length.
            piece = next(pieces, b"") if size else b""
            self._unused_bytes = len(piece) if skips else self._unused_bytes + len(piece)
            if self._unused_bytes > MAX_ITEM_BYTES:
                raise self._too_large()
            return piece

        try:
            yield from parser(SimpleNamespace(read=read), *arguments, multiple_values=True)
        except InputError:
            raise
        except (ijson.JSONError, ArithmeticError, ValueError, SystemError) as error:
            cause = str(error).partition("\n")[0][:80] if isinstance(error, ijson.JSONError) else "a bad number or text"
            fix = "the file is cut short; save it again" if "EOF" in cause else "save it again"
            raise InputError(f"{self.path}: not valid JSON ({cause}); {fix}") from None

    def _too_large(self) -> InputError:
        return InputError(f"{self.path}: holds a value past the limit of {MAX_ITEM_BYTES:,} bytes, as no trace does")

    def _pieces(self) -> Iterator[bytes]:
        """UTF-8 that is cut after commas, so that no word or escape is split."""
        rest, nesting = b"", Nesting(self.path)
        for text in text_chunks(self.path, MAX_STREAM_BYTES):
            nesting.check(encoded := text.encode())
            piece, comma, rest = (rest + encoded).rpartition(b",")
            if len(rest) > MAX_ITEM_BYTES:
                raise self._too_large()
            if comma:
                yield self._checked(piece + comma)
        if rest:
            yield self._checked(rest)

    def _checked(self, piece: bytes) -> bytes:
        # Python refuses to read so long a number, and ijson then crashes.
        if _LONGEST_NUMBER in piece.translate(_DIGITS_ALIKE):
            raise InputError(f"{self.path}: holds a number of {len(_LONGEST_NUMBER)} digits or more, as no trace does")
        for key in self._mentioned:
            if (at := piece.rfind(key.encode())) >= 0:
                self._mentioned[key] = piece[at : at + 100]
        # The pattern is slow, and few pieces need it.
        is_suspect = any(word in piece for word in (b"inf", b"nan", b"Infinity", b"NaN"))
        return _NOT_FINITE.sub(b'": null', piece) if is_suspect else piece
