"""Capturing a user's own PyTorch model on one GPU, as rank 0 of many that all run the same ops."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, get_args

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fabricsim.files.writing import check_output
from fabricsim.spec.errors import InputError
from fabricsim.spec.topology import MAX_GPUS
from fabricsim.traces.files import save_trace
from fabricsim.traces.format import FORMAT, CollectiveName, Trace
from fabricsim.traces.kernel_names import op_named
from fabricsim.traces.recording import dtype_named
from fabricsim_kernels.capture.gpu import Gpu

_NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor")


@contextmanager
def one_of(ranks: int) -> Iterator[None]:
    """Inside, `torch.distributed` has `ranks` ranks. This process is rank 0, and collectives move no data."""
    if not 1 <= ranks <= MAX_GPUS:
        raise InputError(f"one_of: {ranks} is not a number of ranks from 1 to {MAX_GPUS}")
    if dist.is_initialized():
        raise InputError("one_of: torch.distributed is already initialised; leave init_process_group out")
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        yield
    finally:
        dist.destroy_process_group()


def _tile(group: tuple[int, ...], ranks: int) -> list[list[int]]:
    """Rank 0's group and its shifted copies, as in a device mesh."""
    free, groups = set(range(ranks)), []
    for first in range(ranks):
        if first in free:
            groups.append([first + rank for rank in group])
            if first not in groups[-1] or not free.issuperset(groups[-1]):
                raise InputError(f"record: groups like {list(group)[:8]} do not tile {ranks} ranks; use `import`")
            free.difference_update(groups[-1])
    return groups


class _Collectives(TorchDispatchMode):  # type: ignore[misc]
    """Notes each collective, and marks both its ends for the profiler."""

    def __init__(self, gpu: Gpu) -> None:
        super().__init__()
        self.gpu = gpu
        self.ops: list[dict[str, Any]] = []
        self.group_names: dict[tuple[int, ...], str] = {}

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, DTensor) for kind in types):
            # It comes back as ops on plain tensors, and collectives.
            return NotImplemented
        if getattr(function, "namespace", "") in _NAMESPACES:
            given = dict(zip((argument.name for argument in function._schema.arguments), args, strict=False))
            given |= kwargs or {}
            if "process_group" in given or "group_name" in given:
                self.ops.append(self._describe(function._schema.name, given))
                self.gpu.mark()
                result = function(*args, **kwargs or {})
                self.gpu.mark()
                return result
        return function(*args, **kwargs or {})

    def _describe(self, name: str, given: dict[str, Any]) -> dict[str, Any]:
        if (op := op_named(name)) not in get_args(CollectiveName):
            raise InputError(f"record: {name} makes ranks differ; profile a real run and use `fabricsim import`")
        group = dist.ProcessGroup.unbox(given["process_group"]) if "process_group" in given else given["group_name"]
        ranks = tuple(dist.get_process_group_ranks(_resolve_process_group(group) if isinstance(group, str) else group))
        arguments = tree_leaves([value for key, value in given.items() if not key.startswith("out")])
        inputs = [value for value in arguments if isinstance(value, torch.Tensor)]
        size_bytes = sum(x.nbytes for x in inputs) * {"all_gather": len(ranks), "barrier": 0}.get(str(op), 1)
        label = self.group_names.setdefault(ranks, f"group-{len(self.group_names)}")
        described = {"kind": "collective", "op": op, "group": label, "bytes": size_bytes}
        described |= {"root": given.get("root_rank", given.get("src", 0)), "dtype": dtype_named(str(inputs[0].dtype))}
        if len(set(rows := given.get("input_split_sizes") or ())) > 1:
            described["bytes_to"] = [size_bytes * count // sum(rows) for count in rows]
        return described


@contextmanager
def record(path: str | Path) -> Iterator[None]:
    """Writes the kernels and collectives that run inside as a trace: one stream, back to back, as in a CUDA graph."""
    path, gpu = check_output(path, "trace"), Gpu()
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    collectives = _Collectives(gpu)
    with gpu.profile() as pieces, collectives:
        yield
    if len(pieces) != 2 * len(collectives.ops) + 1:
        raise InputError("record: the profiler missed kernels; check that no other profiler runs")
    ops: list[dict[str, Any]] = []
    # The odd pieces hold what the stand-in backend did in place of a collective.
    for number, piece in enumerate(pieces[::2]):
        for name, start_ns, end_ns in piece[number > 0 :]:
            ops.append({"kind": "kernel", "name": name[:200], "time_ns": round(end_ns - start_ns)})
        ops += collectives.ops[number : number + 1]
    if not ops:
        raise InputError("record: nothing ran on the GPU; move the model and its inputs there")
    trace = {
        "format": FORMAT,
        "ranks": ranks,
        "source": {"gpu": gpu.name, "accelerator": gpu.accelerator, "software": gpu.software},
        "groups": {name: _tile(group, ranks) for group, name in collectives.group_names.items()},
        "programs": [{"ranks": range(ranks), "blocks": [{"ops": ops}]}],
    }
    save_trace(Trace.model_validate(trace), path)
