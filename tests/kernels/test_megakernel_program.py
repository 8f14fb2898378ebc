"""The megakernel's programs, which need no GPU: who does what, in which order, and what is refused."""

import struct

import pytest
import torch

from fabricsim.compute.ops import Op
from fabricsim.spec.errors import InputError
from fabricsim_kernels.capture.trials import relative_error
from fabricsim_kernels.layer import plain
from fabricsim_kernels.megakernel.blocks import Requests, add_attention, add_mlp
from fabricsim_kernels.megakernel.decoder import Decoder
from fabricsim_kernels.megakernel.experts import ExpertWeights, Router
from fabricsim_kernels.megakernel.latent import LatentWeights
from fabricsim_kernels.megakernel.layers import LatentLayer, Layer
from fabricsim_kernels.megakernel.program import CAPACITIES, Flag, Kind, Program
from fabricsim_kernels.megakernel.projections import Matrix, Stream
from fabricsim_kernels.megakernel.schedule import deal, plan_attention
from fabricsim_kernels.operands import in_float32, make_operands

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def sms(monkeypatch):
    monkeypatch.setattr("fabricsim_kernels.hopper.usable_sms", lambda device: 132)


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def latent_layer(shared=True, **changes):
    attention = Matrix(empty(32 + 576, 256)), empty(32), Matrix(empty(3 * 80, 32)), empty(512), empty(3, 512, 16)
    attention = LatentWeights(*attention, empty(3, 32, 512), Matrix(empty(256, 96)))
    shared = (Matrix(empty(96, 256)), Matrix(empty(256, 48))) if shared else None
    experts = ExpertWeights(Router(empty(8, 256), 2), Matrix(empty(4, 64, 256)), Matrix(empty(4, 256, 32)), shared)
    attention, experts = (
        weights._replace(**{key: value for key, value in changes.items() if key in weights._fields})
        for weights in (attention, experts)
    )
    return LatentLayer(empty(256), attention, 0.1, empty(256), experts)


def programs(layers, requests, pages, dtype=torch.bfloat16, layer=None):
    gain = torch.empty(256, dtype=torch.bfloat16)
    qkv, out, up, down = (
        Matrix(torch.empty(shape, dtype=dtype)) for shape in ((512, 256), (256, 256), (96, 256), (256, 48))
    )
    head = Matrix(torch.empty(999, 256, dtype=torch.bfloat16))
    decoder = Decoder(
        head.weight, [layer or Layer(gain, qkv, out, gain, up, down)] * layers, gain, head, torch.ones(32), 1e-5
    )
    table = torch.zeros(requests, pages, dtype=torch.int32)
    step = decoder.requests(1, table, table[:, 0] + 1)
    return decoder.programs(head.weight[:requests], decoder.empty_cache(1), step)[0]


def accesses(program, instruction):
    """The addresses that it reads and writes, apart from weights and caches."""
    source, target, *others = instruction.tensors
    reads, writes = [source], [target]
    if instruction.kind == Kind.NORM:
        reads, writes = [source, others[0]], [target, others[2]]
    elif instruction.kind not in (Kind.PROJECT, Kind.ROUTE):
        (reads if instruction.kind == Kind.MERGE else writes).append(program.attention.log_sums)
    if instruction.kind == Kind.ATTEND_LATENTS:
        reads += program.latent[:2]
    return ({tensor.data_ptr() for tensor in tensors if tensor is not None} for tensors in (reads, writes))


@pytest.mark.parametrize(("requests", "pages"), [(1, 1), (1, 16), (1, 4000), (2, 16), (5, 300), (16, 2)])
@pytest.mark.parametrize("layer", ["dense", "experts", "experts and a shared one"])
def test_the_counter_orders_every_pair_of_instructions_that_share_memory(requests, pages, layer):
    (program,) = programs(3, requests, pages, layer=None if layer == "dense" else latent_layer("shared" in layer))
    instructions = program.instructions
    # The counter cannot reach an instruction's `done` before all its workers have signalled.
    signals = [each.shares.workers * bool(each.flags & Flag.SIGNALS) for each in instructions]
    done = [sum(signals[: next((n for n in range(i, len(signals)) if signals[n]), i) + 1]) for i in range(len(signals))]
    for index, later in enumerate(instructions):
        reads, writes = accesses(program, later)
        assert not reads & writes
        assert later.after == sum(signals[:index])
        for number, earlier in enumerate(instructions[:index]):
            earlier_reads, earlier_writes = accesses(program, earlier)
            if earlier_writes & (reads | writes) or earlier_reads & writes:
                assert later.after >= done[number] > earlier.after
        if later.tensors[0] is None:
            filler = next(each for each in reversed(instructions[:index]) if each.kind in (Kind.NORM, Kind.MERGE))
            assert (filler.tensors[1], filler.shares.workers) == (None, later.shares.workers)
        if not signals[index] and index + 1 < len(instructions):
            assert instructions[index + 1].shares.workers >= later.shares.workers
    # The counter is cleared while the last instruction runs.
    assert not signals[-1]


def test_a_deep_model_is_cut_into_launches_that_fit_a_kernels_arguments():
    first, second = programs(80, 3, 300)
    assert len(first.instructions) + len(second.instructions) == 80 * 8 + 2
    assert len(first.instructions) <= CAPACITIES[-1] and 128 + 64 * CAPACITIES[-1] <= 32764
    assert second.instructions[0].tensors[0] is first.instructions[-1].tensors[1]
    assert second.instructions[0].after == 0


def test_inputs_are_fp16_exactly_where_the_weights_are_fp8():
    for pages in (1, 16, 4000):
        (program,) = programs(2, 1, pages, plain.FP8)
        for before, each in zip(program.instructions, program.instructions[1:], strict=False):
            widens = each.kind == Kind.PROJECT and bool(each.flags & Flag.FP8)
            assert bool(before.flags & Flag.FP16_OUT) == widens


def test_an_instruction_is_packed_as_the_kernel_declares_it():
    (program,) = programs(1, 1, 1)
    words, logits = program.words(), program.instructions[-1]
    *addresses, kind, _, workers, after, columns, units, share = struct.unpack("5Q2h5i", struct.pack("8q", *words[-8:]))
    assert 8 * len(words) == 128 + 64 * len(program.instructions)
    assert addresses == [0, logits.tensors[1].data_ptr(), logits.tensors[2].data_ptr(), 0, 0]
    assert (kind, workers, after, columns, units, share) == (1, 125, logits.after, 256, 999, 8)


@pytest.mark.parametrize("sms", [1, 7, 114, 132])
def test_work_is_dealt_evenly_and_no_worker_is_idle(sms):
    for units in (1, 131, 132, 133, 1280, 128256):
        workers, _, share = deal(units, sms)
        assert workers <= sms and (workers - 1) * share < units <= workers * share < units + max(sms, share)


@pytest.mark.parametrize("requests", [1, 3, 16])
@pytest.mark.parametrize("context", [64, 1024, 2**17])
def test_attention_is_split_to_fill_the_sms_and_its_merge_reads_every_split(requests, context):
    plan = plan_attention(requests, 1, context, 8, 1, 128, 1, 132)
    assert plan.pieces.units == requests * plan.splits <= 132
    assert plan.splits <= 8 * plan.merge.share <= 8 * 32
    assert (plan.splits == 1) == (context == 64)
    assert plan.pieces.workers >= 120 or context < 2**17


def add_both(**changes):
    names = "x residual gain qkv qkv_scale out out_scale rotation keys values page_table lengths".split()  # noqa: SIM905
    given = dict(zip(names, make_operands(Op("attention_block", (2, 1, 70, 32, 2, 1, 64, 2)), CPU), strict=True))
    given["down"] = torch.empty(32, 16, dtype=torch.bfloat16)
    given |= {name: change(given[name]) for name, change in changes.items()}
    x, residual, gain, qkv, _, out, _, rotation, keys, values, table, lengths, down = given.values()
    program, matrices = Program(len(x), CPU, 1e-5), (Matrix(qkv), Matrix(out))
    stream = add_attention(
        program, Stream(x, residual), gain, *matrices, keys, values, Requests(rotation, table, lengths)
    )
    add_mlp(program, stream, gain, Matrix(x.new_empty(2 * down.shape[1], 32)), Matrix(down))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": lambda x: x.half()}, r"x is \[2, 32\] torch.float16"),
        ({"x": lambda x: x[[0, 1, 1]]}, "3 tokens for 2 requests"),
        ({"x": lambda x: x.repeat(9, 1)}, "up to 8, not 18 tokens"),
        ({"qkv": lambda qkv: qkv[:-64]}, r"qkv is \[192, 32\].*must be \[256, 32\]"),
        ({"out": lambda out: out.T.contiguous().T}, "attention out must be contiguous"),
        ({"gain": lambda gain: torch.cat([gain, gain])[1:33]}, "aligned to 16 bytes"),
        ({"keys": lambda keys: keys[..., :32]}, "heads of size 64 or 128"),
        ({"keys": lambda keys: keys[0]}, "pages, key heads"),
        ({"values": lambda values: values.to(plain.FP8)}, "values is .* but must be .*bfloat16"),
        ({"page_table": lambda table: table.long()}, "page_table is .*int64"),
        ({"down": lambda down: down[:, :8].contiguous()}, "pad them to a multiple of 16"),
    ],
)
def test_operands_that_the_kernel_would_misread_are_refused(changes, message):
    add_both()
    with pytest.raises(InputError, match=message):
        add_both(**changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"keys": empty(3, 256, 16)}, r"keys is \[3, 256, 16\].*must be \[3, 512, 16\]"),
        ({"values": empty(32, 512)}, "heads, value size, 512"),
        ({"queries": Matrix(empty(240, 32).to(plain.FP8), torch.ones(2, 1))}, "multiple of 128"),
        ({"latents": Matrix(empty(608, 256).to(plain.FP8), torch.ones(4, 2))}, r"scale of latents.*must be \[5, 2\]"),
        ({"latents": Matrix(empty(608, 256), torch.ones(5, 2))}, "latents is .* but must be .*float8"),
        ({"router": Router(empty(8, 256), 9)}, "top_k: is more than the 8 experts"),
        ({"router": Router(empty(600, 256), 2)}, "up to 512 experts"),
        ({"router": Router(empty(8, 256), 2, None, 2, 1)}, "groups: need a bias"),
        ({"first_expert": 5}, "4 experts from 5 on are not among the 8"),
        ({"up": Matrix(empty(4, 64, 256).to(plain.FP8))}, "shared expert up is torch.bfloat16"),
    ],
)
def test_latent_and_expert_weights_that_the_kernel_would_misread_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        programs(1, 1, 1, layer=latent_layer(**changes))


def test_the_attention_reference_is_pytorchs_attention_over_the_cache_with_its_new_entries():
    operands = in_float32(make_operands(Op("attention_block", (1, 3, 66, 32, 4, 2, 16, 2)), CPU))
    x, residual, gain, qkv, _, out, _, rotation, keys, values, table, _ = operands
    heads = (torch.nn.functional.rms_norm(x + residual, (32,), gain, 1e-5) @ qkv.T).view(3, 8, 16).transpose(0, 1)
    turned = torch.complex(*heads[:6].chunk(2, dim=-1)) * torch.complex(*rotation.chunk(2, dim=-1))
    q, new_keys = torch.cat([turned.real, turned.imag], dim=-1).split([4, 2])
    past = [cache[table[0]].transpose(0, 1).flatten(1, 2)[:, :63] for cache in (keys, values)]
    k, v = torch.cat([past[0], new_keys], dim=1), torch.cat([past[1], heads[6:]], dim=1)
    mask = torch.ones(3, 66, dtype=torch.bool).tril(63)
    attended = torch.nn.functional.scaled_dot_product_attention(q[None], k[None], v[None], mask, enable_gqa=True)
    assert relative_error(plain.attention_block(*operands)[0], attended[0].transpose(0, 1).flatten(1) @ out.T) < 1e-5
