"""The decode megakernel on a Hopper GPU."""

from functools import partial
from itertools import pairwise

import pytest
import torch
from kernel_checks import assert_decoder_replays_agree, block_error, block_tolerance, decode, in_bf16

from fabricsim.compute.ops import Op
from fabricsim_kernels import hopper
from fabricsim_kernels.capture.trials import reference, relative_error
from fabricsim_kernels.layer.plain import FP8
from fabricsim_kernels.megakernel import ops
from fabricsim_kernels.megakernel.blocks import add_head, add_mlp
from fabricsim_kernels.megakernel.decoder import Decoder
from fabricsim_kernels.megakernel.program import Program
from fabricsim_kernels.megakernel.projections import Matrix, Stream
from fabricsim_kernels.operands import PAGE, make_operands

pytestmark = pytest.mark.skipif(bool(hopper.missing()), reason=str(hopper.missing()))
DEVICE = torch.device("cuda", 0)

# Tokens, hidden size, width.
MLPS = [(1, 16, 16), (1, 8192, 3584), (2, 2896, 1040), (3, 576, 9008), (8, 16384, 272), (9, 1040, 48), (16, 4112, 4496)]
# Requests, new tokens, context, hidden size, heads, key heads, head size, bytes of a cached value.
ATTENTIONS = [
    (1, 1, 1, 48, 1, 1, 64, 2),
    (1, 1, 1024, 8192, 8, 1, 128, 1),
    (1, 1, 1025, 1040, 32, 8, 128, 2),
    (1, 1, 40001, 272, 16, 1, 128, 2),
    (2, 1, 700, 576, 9, 3, 64, 1),
    (1, 8, 131, 576, 5, 1, 128, 2),
    (3, 3, 770, 272, 6, 2, 64, 2),
    (4, 4, 257, 272, 7, 1, 128, 1),
    (16, 1, 333, 2064, 20, 20, 64, 2),
]
BLOCKS = [Op("mlp_block", shape, precision) for shape in MLPS for precision in ("bf16", "fp8")]
BLOCKS += [Op("attention_block", shape, precision) for shape in ATTENTIONS for precision in ("bf16", "fp8")]
tolerance = partial(block_tolerance, roundings=4)


@pytest.mark.parametrize("op", BLOCKS, ids=str)
def test_blocks_match_float32(op):
    assert block_error(op) < tolerance(op)


@pytest.mark.parametrize("cache_bytes", [1, 2])
def test_ragged_requests_add_only_their_new_entries_and_ignore_unwritten_slots(cache_bytes):
    lengths, op = [2, 1500, 64, 65, 129], Op("attention_block", (5, 2, 1500, 272, 4, 2, 128, cache_bytes))
    *operands, keys, values, table, _ = make_operands(op, DEVICE)
    paging = table, torch.tensor(lengths, dtype=torch.int32, device=DEVICE)
    expected = reference(op, (*operands, keys, values, *paging))
    positions = torch.zeros(len(keys), 2, PAGE, dtype=torch.int64, device=DEVICE)
    positions[table] = torch.arange(table.shape[1] * PAGE, device=DEVICE).view(-1, 1, PAGE) - paging[1].view(
        -1, 1, 1, 1
    )
    for cache in (keys, values):
        cache.view(torch.uint8)[positions >= -2] = 0xFF
    out, _, *caches = ops.attention_block(*operands, keys, values, *paging)
    for request in range(5):
        assert relative_error(out[2 * request :][:2], expected[0][2 * request :][:2]) < tolerance(op)
    new = (positions >= -2) & (positions < 0)
    for cache, wanted in zip(caches, expected[2:], strict=True):
        assert torch.equal(cache.float()[positions < -2], wanted[positions < -2])
        assert relative_error(cache.float()[new], wanted[new]) < tolerance(op)
        assert cache.float()[positions >= 0].isnan().all()


def test_every_fp8_weight_is_widened_exactly():
    """A norm of equal values is its gain, so the head returns one column of its weights."""
    codes = torch.arange(256, device=DEVICE).to(torch.uint8)
    weight = codes[codes & 127 != 127].view(FP8)[:, None].repeat(1, 16)
    for column in range(4):
        program, gain = Program(1, DEVICE, 0.0), torch.eye(16, dtype=torch.bfloat16, device=DEVICE)[column]
        logits = add_head(program, Stream(torch.ones_like(gain)[None]), gain, Matrix(weight))
        program.run()
        assert torch.equal(logits[0].float(), weight[:, column].float())


def test_the_timeline_shows_that_no_sm_starts_on_an_input_before_all_have_worked_on_it():
    x, residual, gain, up, _, down, _ = make_operands(Op("mlp_block", (5, 4096, 4096)), DEVICE)
    program = Program(5, DEVICE, 1e-5)
    add_mlp(program, Stream(x, residual), gain, Matrix(up), Matrix(down))
    times_us = program.measure()
    rows = [times_us[: each.shares.workers, index] for index, each in enumerate(program.instructions)]
    assert times_us.isfinite().sum() == sum(row.numel() for row in rows)
    assert all((row.diff() >= 0).all() for row in rows)
    assert all(earlier[:, 1].max() < later[:, 1].min() for earlier, later in pairwise(rows))


def llama(**sizes):
    """SmolLM2-135M's shapes, unless others are given. The weights are large enough for attention to be uneven."""
    transformers = pytest.importorskip("transformers")
    smol = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    smol |= {"num_hidden_layers": 30, "vocab_size": 49152, "rms_norm_eps": 1e-5, "initializer_range": 0.04}
    torch.manual_seed(0)
    with DEVICE:
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**smol | sizes)).requires_grad_(False)
    for weight in model.parameters():
        weight.copy_((weight if weight.dim() > 1 else 0.5 + torch.rand_like(weight)).bfloat16())
    return model.eval()


@pytest.mark.parametrize(
    ("sizes", "requests", "new_tokens", "length"),
    [
        ({}, 1, 1, 70),
        ({"num_hidden_layers": 4, "head_dim": 128}, 4, 4, 200),
        ({"num_hidden_layers": 65, "vocab_size": 1001, "initializer_range": 0.02}, 2, 3, 9),
    ],
)
def test_logits_are_as_near_to_float32_as_those_of_transformers_in_bf16(sizes, requests, new_tokens, length):
    model = llama(**sizes)
    tokens = torch.randint(model.config.vocab_size, (requests, length), device=DEVICE)
    expected, logits = model(tokens).logits, decode(Decoder.from_transformers(model), tokens, new_tokens)
    ours, theirs = relative_error(logits, expected), relative_error(in_bf16(model)(tokens).logits, expected)
    print(f"error of the logits: {ours:.4f}, and {theirs:.4f} by transformers in BF16")
    assert ours < 1.2 * theirs < 0.15


def test_fp8_weights_give_the_logits_of_the_same_weights_in_float32():
    model = llama(num_hidden_layers=3)
    decoder = Decoder.from_transformers(model, FP8)
    for layer, ours in zip(model.model.layers, decoder.layers, strict=True):
        attention, mlp = layer.self_attn, layer.mlp
        theirs = [(attention.q_proj, attention.k_proj, attention.v_proj), (attention.o_proj,)]
        theirs += [(mlp.gate_proj, mlp.up_proj), (mlp.down_proj,)]
        for linears, (weight, scale) in zip(theirs, (ours.qkv, ours.out, ours.up, ours.down), strict=True):
            parts = (weight.float() * scale).split([linear.out_features for linear in linears])
            for linear, part in zip(linears, parts, strict=True):
                assert relative_error(part, linear.weight) < 0.04
                linear.weight.copy_(part)
    tokens = torch.randint(1000, (2, 140), device=DEVICE)
    assert relative_error(decode(decoder, tokens, 2), model(tokens).logits) < 0.02


@pytest.mark.parametrize(("dtype", "requests"), [(torch.bfloat16, 1), (FP8, 1), (torch.bfloat16, 5), (FP8, 16)])
def test_a_thousand_replays_give_the_same_bits(dtype, requests):
    decoder = Decoder.from_transformers(llama(num_hidden_layers=4, hidden_size=2304, head_dim=128), dtype)
    assert_decoder_replays_agree(decoder, dtype, requests)
