"""Reading tables of operator timings. A table's columns say which kind of kernel it timed."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from fabricsim.compute.operators.loads import busiest_load
from fabricsim.compute.operators.terms import FORMATS
from fabricsim.compute.ops import Op, activations
from fabricsim.files.columns import Account, Titles, plain_title
from fabricsim.files.csv_files import CsvFile, read_csv
from fabricsim.files.text import read_text
from fabricsim.spec.errors import InputError, suggest
from fabricsim.spec.units import ceil_div

MAX_FILE_BYTES = 2**26
_MAX_SIZE, _MAX_EXPERTS = 2**24, 2**16

# Other libraries' names for our formats.
_SPELLINGS = {
    "bf16": ("bfloat16", "fp16", "float16", "half"),
    "fp8": ("float8", "float8_e4m3fn", "float8_e4m3fnuz"),
    "mxfp4": ("fp4", "fp4_block", "float4_e2m1fn_x2"),
    "w4a8": ("w4a8_mxfp4_mxfp8", "w4a8_mxfp4_fp8"),
    "w4a16": ("w4a16_mxfp4",),
}
_FORMATS = {name: ours for ours in FORMATS for name in (ours, *_SPELLINGS.get(ours, ()))}
# Sizes that a table may leave out. Those of latent attention are DeepSeek's, which other models have kept.
_DEFAULTS = {"moe_tp": 1, "ep": 1, "new_tokens": 1, "kv_rank": 512, "rope_size": 64, "latent_head_dim": 128}
_SIZES = (
    *("m", "n", "k", "batch", "tokens", "cached_tokens", "heads", "kv_heads", "head_dim"),
    *("hidden", "width", "topk", "experts", "rows", "experts_read", "dispatched", "permutes", *_DEFAULTS),
)
_TEXTS = ("gpu", "framework", "kernel", "op", "dtype", "kv_dtype", "distribution")
_COLUMNS = {plain_title(name): name for name in (*_SIZES, *_TEXTS, "time_us")}


class Timing(NamedTuple):
    gpu: str
    engine: str
    kernel: str
    op: str
    number_format: str
    # Expert kernels that take the rows of a dispatch.
    dispatched: bool
    shape: tuple[int, ...]
    # What the time includes that a step lists as ops of their own.
    includes: tuple[Op, ...]
    # Rows of one family, such as one weight matrix at every batch, are left out of the fit together.
    family: tuple[int, ...]
    time_ns: float


class _Kernel(NamedTuple):
    op: str
    shape: tuple[int, ...]
    family: tuple[int, ...]
    includes: tuple[Op, ...] = ()


class _Row(NamedTuple):
    size: Mapping[str, int]
    text: Mapping[str, str]
    number_format: str

    def sizes(self, *names: str) -> tuple[int, ...]:
        return tuple(self.size[name] for name in names)

    def rope(self, tokens: int, *heads: int) -> tuple[Op, ...]:
        """An engine's attention op also rotates the new tokens and writes them to the cache."""
        return (Op("rope", (self.size["batch"] * tokens, *heads), FORMATS[self.number_format].precision),)


def _gemm(row: _Row) -> _Kernel:
    m, n, k = row.sizes("m", "n", "k")
    # An engine's linear layer starts from BF16. A bare kernel, with no framework, is given quantised inputs.
    quantises = row.number_format != "bf16" and row.text["framework"]
    quantize = Op("quantize", (m, k), "fp8-block" if row.number_format == "fp8_block" else "fp8")
    return _Kernel("gemm", (m, n, k), (n, k), (quantize,) if quantises else ())


def _decode_attention(row: _Row) -> _Kernel:
    batch, new, cached, *heads = row.sizes("batch", "new_tokens", "cached_tokens", "heads", "kv_heads", "head_dim")
    return _Kernel("decode_attention", (batch, new, cached + new, *heads), tuple(heads), row.rope(new, *heads))


def _prefill_attention(row: _Row) -> _Kernel:
    batch, tokens, *heads = row.sizes("batch", "tokens", "heads", "kv_heads", "head_dim")
    shape = (batch, tokens, tokens, *heads, heads[-1])
    return _Kernel("prefill_attention", shape, tuple(heads), row.rope(tokens, *heads))


def _mla_decode(row: _Row) -> _Kernel:
    batch, new, cached, heads, rank, rope = row.sizes(
        "batch", "new_tokens", "cached_tokens", "heads", "kv_rank", "rope_size"
    )
    shape = (batch, new, cached + new, heads, rank, rope)
    return _Kernel("mla_decode", shape, (batch,), row.rope(new, heads, 1, rope))


def _mla_prefill(row: _Row) -> _Kernel:
    batch, tokens, heads, size, rope = row.sizes("batch", "tokens", "heads", "latent_head_dim", "rope_size")
    shape = (batch, tokens, tokens, heads, heads, size + rope, size)
    return _Kernel("prefill_attention", shape, (heads,), row.rope(tokens, heads, 1, rope))


def _mla_product(row: _Row) -> _Kernel:
    heads, tokens, rank, size = row.sizes("heads", "tokens", "kv_rank", "latent_head_dim")
    if not row.text["op"].endswith(("pre", "post")):
        raise ValueError("op: must end in 'pre' for the product before attention, or 'post' for the one after")
    matrix = (rank, size) if row.text["op"].endswith("pre") else (size, rank)
    return _Kernel("batched_gemm", (heads, tokens, *matrix), (tokens,))


def _experts(row: _Row) -> _Kernel:
    tokens, hidden, top_k, experts, tp, ep = row.sizes("tokens", "hidden", "topk", "experts", "moe_tp", "ep")
    if not max(top_k, ep) <= experts <= _MAX_EXPERTS:
        raise ValueError(f"experts: must be at least topk and ep, and at most {_MAX_EXPERTS:,}")
    if row.size["rows"]:
        read, rows = row.size["experts_read"] or min(row.size["rows"], ceil_div(experts, ep)), row.size["rows"]
    else:
        try:
            read, rows = busiest_load(row.text["distribution"], tokens, top_k, experts, ep)
        except ValueError as error:
            raise ValueError(f"distribution: {error}; or give the GPU's `rows`") from None
    around: tuple[Op, ...] = ()
    if not row.size["dispatched"]:
        around = Op("route", (tokens, experts, top_k)), Op("weighted_sum", (tokens, ceil_div(top_k, ep), hidden))
    elif row.size["permutes"]:
        gather = Op("gather", (rows, hidden), activations(FORMATS[row.number_format].precision))
        around = gather, Op("weighted_sum", (min(tokens, rows), ceil_div(top_k, ep), hidden))
    shape = (read, rows, tokens, hidden, 3 * hidden * ceil_div(row.size["width"], tp))
    return _Kernel("experts", shape, (shape[-1], experts, ep), around)


# A table is of the first kind whose columns it has.
_KINDS: dict[tuple[str, ...], Callable[[_Row], _Kernel]] = {
    ("m", "n", "k"): _gemm,
    ("hidden", "width", "topk", "experts", "tokens"): _experts,
    ("batch", "cached_tokens", "heads", "kv_heads", "head_dim"): _decode_attention,
    ("batch", "tokens", "heads", "kv_heads", "head_dim"): _prefill_attention,
    ("batch", "cached_tokens", "heads"): _mla_decode,
    ("batch", "tokens", "heads"): _mla_prefill,
    ("op", "tokens", "heads"): _mla_product,
}


class UnknownTable(InputError):
    """Its columns are those of no kind of kernel."""


def _size(cell: str) -> int:
    """0 for a blank."""
    if cell and not (cell.removesuffix(".0").isdecimal() and float(cell) <= _MAX_SIZE):
        raise ValueError(f"'{cell[:40]}' is not a size; give a whole number up to {_MAX_SIZE:,}")
    return int(float(cell or 0))


def _number_format(cell: str) -> str:
    if (name := cell.lower().removeprefix("torch.") or "bf16") not in _FORMATS:
        raise ValueError(f"'{cell[:40]}' is not a number format; {suggest(name, FORMATS)}")
    return _FORMATS[name]


def _columns_of_kind(table: CsvFile) -> tuple[str, ...]:
    # A table with only one of these two is grouped-query attention that lacks the other, and not latent attention.
    partly_grouped = {"kv_heads", "head_dim"} & table.cells.keys()
    kinds = [columns for columns in _KINDS if partly_grouped <= set(columns)]
    if found := next((columns for columns in kinds if table.cells.keys() >= set(columns)), None):
        return found
    experts = {"ep", "distribution", "topk"} & table.cells.keys()
    nearest = max(kinds, key=lambda columns: (bool(experts) and "topk" in columns, len(table.cells.keys() & columns)))
    missing = ", ".join(name for name in nearest if name not in table.cells)
    raise UnknownTable(f"{table.label}: its columns give no kernel's shape; add {missing}")


def read_timings(path: Path, columns: Mapping[str, str] | None = None, account: Account | None = None) -> list[Timing]:
    text = read_text(path, MAX_FILE_BYTES)
    titles = Titles(lambda title: _COLUMNS.get(plain_title(title)), mapped=columns or {})
    table = read_csv(str(path), text, ("time_us",), titles)
    needed = _columns_of_kind(table)
    sizes = {name: table.quantities(name, _size, whole=True) for name in _SIZES}
    texts = {name: table.parse(name, str if name == "gpu" else str.lower) for name in _TEXTS}
    formats = table.parse("kv_dtype" if "kv_dtype" in table.cells else "dtype", _number_format)
    if not table.lines:
        raise InputError(f"{path}: holds no timings; add a row under the header")
    if account:
        account.add(table.account())
        if blank := table.parse("kv_dtype" if "kv_dtype" in table.cells else "dtype", str).count(""):
            account.warnings.append(
                f"{path.name}: {blank:,} rows give no dtype, and are read as bf16; fill that column in"
            )
    timings = []
    for at, time_us in enumerate(table.numbers("time_us")):
        size = {name: column[at] or _DEFAULTS.get(name, 0) for name, column in sizes.items()}
        row = _Row(size, {name: column[at] for name, column in texts.items()}, formats[at])
        given = size | {"time_us": time_us, "op": 1, "cached_tokens": 1}
        if empty := next((name for name in (*needed, "time_us") if not given[name]), None):
            raise table.error(at, empty, "must be more than 0; correct it, or remove the row")
        try:
            op, shape, family, includes = _KINDS[needed](row)
        except ValueError as error:
            raise table.error(at, *str(error).split(": ", 1)) from None
        source = row.text["gpu"], row.text["framework"], row.text["kernel"]
        timings.append(
            Timing(*source, op, formats[at], bool(size["dispatched"]), shape, includes, family, 1000 * time_us)
        )
    return timings
