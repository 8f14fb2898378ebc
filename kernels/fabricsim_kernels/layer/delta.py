"""The decode step of a fixed-state layer: a short convolution, then the gated delta rule (Qwen3.5, Kimi).

Both update a request's state in place, at its entry of `slots`. No two requests may share a slot. A negative slot marks
a graph's padding: it changes no state, and its output is that of a state of zeros.
"""
# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"

import torch
import triton
import triton.language as tl
from torch import Tensor

_EPSILON = 1e-6
_CHANNELS = 512
_COLUMNS = 64


@triton.jit
def _convolve(x, weight, history, slots, out, stride, channels, TAPS: tl.constexpr, BLOCK: tl.constexpr):
    request, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot, inside = tl.load(slots + request).to(tl.int64), columns < channels
    later = tl.load(x + request * stride + columns, inside, 0)
    total = later.to(tl.float32) * tl.load(weight + (TAPS - 1) * channels + columns, inside, 0).to(tl.float32)
    for tap in tl.static_range(TAPS - 2, -1, -1):
        entry = history + (slot * (TAPS - 1) + tap) * channels + columns
        earlier = tl.load(entry, inside & (slot >= 0), 0)
        tl.store(entry, later, inside & (slot >= 0))
        total += earlier.to(tl.float32) * tl.load(weight + tap * channels + columns, inside, 0).to(tl.float32)
        later = earlier
    tl.store(out + request * channels + columns, total * tl.sigmoid(total), inside)


@triton.jit
def _load_head(x, strides, request, head, columns, inside):
    return tl.load(x + request * strides[0] + head * strides[1] + columns * strides[2], inside, 0).to(tl.float32)


@triton.jit
def _step(
    q, q_strides, k, k_strides, v, v_strides, log_decay, decay_strides, beta, state, slots, out, heads, group, epsilon,
    KEY: tl.constexpr, VALUE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    # A head's columns do not depend on each other, so each program takes a few, and reads and writes them once.
    parts: tl.constexpr = (VALUE + COLUMNS - 1) // COLUMNS
    index = (tl.program_id(0) // parts).to(tl.int64)
    request, head = index // heads, index % heads
    rows, columns = tl.arange(0, ROWS), tl.program_id(0) % parts * COLUMNS + tl.arange(0, COLUMNS)
    slot = tl.load(slots + request).to(tl.int64)
    entries = state + (slot * heads + head) * KEY * VALUE + (rows[:, None] * VALUE + columns[None, :])
    kept = (rows < KEY)[:, None] & (columns < VALUE)[None, :] & (slot >= 0)
    memory = tl.load(entries, kept, 0).to(tl.float32)
    query = _load_head(q, q_strides, request, head // group, rows, rows < KEY)
    key = _load_head(k, k_strides, request, head // group, rows, rows < KEY)
    value = _load_head(v, v_strides, request, head, columns, columns < VALUE)
    memory *= tl.exp(_load_head(log_decay, decay_strides, request, head, rows, rows < KEY))[:, None]
    query *= tl.rsqrt((tl.sum(query * query) + epsilon) * KEY)
    key *= tl.rsqrt(tl.sum(key * key) + epsilon)
    change = (value - tl.sum(memory * key[:, None], 0)) * tl.load(beta + index).to(tl.float32)
    memory += key[:, None] * change[None, :]
    tl.store(entries, memory, kept)
    tl.store(out + index * VALUE + columns, tl.sum(memory * query[:, None], 0), columns < VALUE)


def _require(name: str, tensor: Tensor, *shape: int, contiguous: bool = False) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} is {list(tensor.shape)}, but must be {list(shape)}")
    if contiguous and not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous")


def convolve(x: Tensor, weight: Tensor, history: Tensor, slots: Tensor) -> Tensor:
    """SiLU of each channel's convolution: x [requests, channels], weight [taps, channels], oldest first.

    `history` [slots, taps - 1, channels] holds the inputs before x, and moves on by one.
    """
    requests, taps, channels = len(x), len(weight), x.shape[-1]
    _require("x", x, requests, channels)
    _require("weight", weight, taps, channels, contiguous=True)
    _require("history", history, len(history), taps - 1, channels, contiguous=True)
    _require("slots", slots, requests, contiguous=True)
    x, out = x if x.stride(1) == 1 else x.contiguous(), x.new_empty(x.shape)
    with torch.cuda.device_of(x):
        _convolve[requests, triton.cdiv(channels, _CHANNELS)](
            x, weight, history, slots, out, x.stride(0), channels, taps, _CHANNELS, num_warps=2
        )
    return out


def gated_delta(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor, slots: Tensor
) -> Tensor:
    """q and k are [requests, key heads, key size], v is [requests, heads, value size], and beta [requests, heads].

    `state` is [slots, heads, key size, value size]. `log_decay` is as beta, or has a value for each row of the state.
    """
    if (q.ndim, v.ndim) != (3, 3) or v.shape[1] % q.shape[1]:
        found = f"got {list(q.shape)} and {list(v.shape)}"
        raise ValueError(f"q and v must be [requests, heads, size], and v's heads a multiple of q's; {found}")
    (requests, key_heads, key_size), (_, heads, value_size) = q.shape, v.shape
    log_decay = log_decay[..., None].expand(-1, -1, key_size) if log_decay.ndim == 2 else log_decay
    _require("k", k, *q.shape)
    _require("v", v, requests, heads, value_size)
    _require("log_decay", log_decay, requests, heads, key_size)
    _require("beta", beta, requests, heads, contiguous=True)
    _require("state", state, len(state), heads, key_size, value_size, contiguous=True)
    _require("slots", slots, requests, contiguous=True)
    out = v.new_empty(v.shape)
    with torch.cuda.device_of(v):
        _step[(requests * heads * triton.cdiv(value_size, _COLUMNS),)](
            *(q, q.stride(), k, k.stride(), v, v.stride(), log_decay, log_decay.stride(), beta, state, slots, out),
            *(heads, heads // key_heads, _EPSILON, key_size, value_size, triton.next_power_of_2(key_size), _COLUMNS),
        )
    return out


def reference(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """The output and the next state, in float32, from each request's own state."""
    q, k = (x.float().repeat_interleave(v.shape[1] // x.shape[1], 1)[..., None] for x in (q, k))
    q, k = (x * torch.rsqrt(x.square().sum(2, keepdim=True) + _EPSILON) for x in (q, k))
    state = state * log_decay.float().exp().reshape(*beta.shape, -1, 1)
    state = state + k * (beta[..., None] * (v.float() - (state * k).sum(2)))[:, :, None]
    return (state * q).sum(2) / q.shape[2] ** 0.5, state
