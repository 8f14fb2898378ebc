"""`fabricsim capture`: a trace of one step of a model, from one GPU that stands in for every rank."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from fabricsim.compute.ops import KernelSet, Op, Precision
from fabricsim.compute.shard import Shard
from fabricsim.compute.step import Batch, Block, Exchange, step_blocks
from fabricsim.spec.errors import InputError
from fabricsim.spec.experts import ExpertSettings
from fabricsim.spec.units import format_bytes, format_time
from fabricsim.traces.format import FORMAT, Trace
from fabricsim_kernels.capture.expert_load import busiest_load
from fabricsim_kernels.capture.gpu import Gpu
from fabricsim_kernels.capture.steps import Chooser, OpTime, Step

log = logging.getLogger("fabricsim")

_STEADY_S = 1.0


def _runnable(shard: Shard, chooser: Chooser) -> Shard:
    """The shard in the nearest precisions that have kernels on this GPU."""
    lowest: Precision = "fp8" if chooser.gpu.has_fp8 else "bf16"
    for wanted in sorted({shard.weights, shard.cache, shard.traffic} - {"bf16", lowest}):
        chooser.note(f"there are no {wanted.upper()} kernels for {chooser.gpu.name}, so {lowest.upper()} ones ran")
    weights, cache = (wanted if wanted == "bf16" else lowest for wanted in (shard.weights, shard.cache))
    return replace(shard, weights=weights, cache=cache, traffic=shard.traffic if lowest == "fp8" else "bf16")


def _kernel(op: Op, time: OpTime, implementation: str) -> dict[str, Any]:
    shape = op.sizes | {"precision": op.precision}
    times = {"time_ns": round(time.time_ns), "gap_ns": round(time.gap_ns)}
    return {"kind": "kernel", "op": op.kind, "shape": shape, "implementation": implementation} | times


def _collective(shard: Shard, exchange: Exchange) -> dict[str, Any]:
    head = {"kind": "collective", "op": exchange.op, "group": exchange.group}
    if exchange.group == "tp" or (moe := shard.model.experts) is None:
        return head | {"bytes": exchange.size_bytes, "dtype": "bf16"}
    experts = {"tokens": exchange.tokens, "top_k": moe.top_k, "count": moe.count, "token_bytes": exchange.size_bytes}
    experts |= {"groups": moe.groups, "top_groups": moe.top_groups}
    return head | {"experts": experts, "dtype": shard.traffic if exchange.op == "dispatch" else "bf16"}


def _program(
    shard: Shard, batch: Batch, stage: int, blocks: list[Block], chooser: Chooser, graph: bool
) -> dict[str, Any]:
    times = Step(blocks, chooser).op_times(_STEADY_S, graph)
    total_ns = sum(blocks[number].repeat * time.time_ns for (number, _), time in times.items())
    log.info("stage %d of %d: %s of kernels", stage + 1, shard.pp, format_time(total_ns * 1000, 4))
    written: list[dict[str, Any]] = []
    for number, block in enumerate(blocks):
        ops = [
            {"name": name} | _kernel(item, times[number, index], chooser.choose(item).name)
            if isinstance(item, Op)
            else {"name": name} | _collective(shard, item)
            for index, (name, item) in enumerate(block.items)
        ]
        written.append({"name": block.name, "repeat": block.repeat, "ops": ops})
    gpus = shard.stage_gpus
    before, after = ({"relative": True, "bytes": shard.handover_bytes(batch.tokens, n)} for n in (stage - 1, stage))
    if stage > 0:
        written.insert(0, {"name": "receive", "ops": [before | {"kind": "recv", "peer": -gpus}]})
    if stage < shard.pp - 1:
        written.append({"name": "send", "ops": [after | {"kind": "send", "peer": gpus}]})
    return {"ranks": range(stage * gpus, (stage + 1) * gpus), "blocks": written}


def _details(shard: Shard, batch: Batch) -> dict[str, Any]:
    details = {"model": shard.model.name, "layers": shard.model.layers}
    details |= {key: getattr(shard, key) for key in ("tp", "pp", "ep", "weights", "cache", "traffic")}
    if requests := batch.decode_requests:
        context = batch.decode_context // requests
        details |= {"decode": {"requests": requests, "context": context, "new_tokens": batch.new_tokens}}
    if batch.chunks:
        past, new = batch.chunks[0]
        details |= {"prefill": {"requests": len(batch.chunks), "context": past + new, "new_tokens": new}}
    return details


def capture_step(
    gpu: Gpu,
    shard: Shard,
    batch: Batch,
    kernels: KernelSet,
    graph: bool = True,
    use: Mapping[str, str] | None = None,
    experts: ExpertSettings | None = None,
    notes: Sequence[str] = (),
) -> Trace:
    """Without `experts`, every GPU's experts get the mean number of rows."""
    chooser = Chooser(gpu, kernels, use)
    chooser.notes += notes
    shard = _runnable(shard, chooser)
    stages, details = [step_blocks(shard, batch, stage) for stage in range(shard.pp)], _details(shard, batch)
    if experts:
        load = busiest_load(shard, experts, batch.tokens * shard.dp)
        stages, chooser.expert_shares = [[load.put_into(shard, b) for b in blocks] for blocks in stages], load.shares
        chooser.notes += load.warnings
        details["experts"] = experts.model_dump(mode="json", exclude_defaults=True)
        details["busiest_gpu"] = {"rows": load.rows, "experts_read": load.experts_read}
    try:
        stages = [chooser.fuse(shard, blocks) for blocks in stages]
        programs = [_program(shard, batch, n, blocks, chooser, graph) for n, blocks in enumerate(stages)]
    except torch.OutOfMemoryError:
        memory = format_bytes(gpu.memory_bytes, 3)
        raise InputError(f"a layer and its check do not fit in {memory}; lower --batch or --context") from None
    for note in chooser.notes:
        log.warning("note: %s", note)
    details |= {"kernels": kernels} | ({"notes": chooser.notes} if chooser.notes else {})
    source = {"gpu": gpu.name, "accelerator": gpu.accelerator, "software": gpu.software, "details": details}
    sizes = {"tp": shard.tp} if shard.tp > 1 else {}
    sizes |= {"ep": shard.stage_gpus} if shard.dp > 1 else {}
    groups = {name: [range(first, first + n) for first in range(0, shard.gpus, n)] for name, n in sizes.items()}
    source["mode"] = "graph" if graph else "eager"
    trace = {"format": FORMAT, "ranks": shard.gpus, "source": source, "groups": groups, "programs": programs}
    return Trace.model_validate(trace)
