"""The decode megakernel's MLA, experts and block scales, on a Hopper GPU."""

from functools import partial

import pytest
import torch
from kernel_checks import (
    FP8,
    assert_decoder_replays_agree,
    block_error,
    block_tolerance,
    decode,
    in_bf16,
    needs_hopper,
    worst_row_error,
)

from fabricsim.compute.ops import Op
from fabricsim_kernels.blockscaled import quantize_weights
from fabricsim_kernels.capture.trials import reference, relative_error
from fabricsim_kernels.layer import plain
from fabricsim_kernels.megakernel import ops
from fabricsim_kernels.megakernel.decoder import Decoder
from fabricsim_kernels.megakernel.experts import ExpertWeights, Router, add_experts
from fabricsim_kernels.megakernel.program import Program
from fabricsim_kernels.megakernel.projections import Matrix, Stream
from fabricsim_kernels.operands import PAGE, make_operands

pytestmark = needs_hopper
DEVICE = torch.device("cuda", 0)

# Each has the dimensions of its op. The second list's widths are whole blocks.
AWKWARD = [
    ("latent_block", (1, 1, 1, 48, 1, 16, 16, 16, 2)),
    ("latent_block", (1, 1, 33, 272, 3, 80, 48, 112, 1)),
    ("latent_block", (2, 1, 700, 1040, 17, 208, 128, 48, 2)),
    ("latent_block", (1, 8, 131, 576, 5, 272, 64, 128, 1)),
    ("latent_block", (3, 3, 770, 272, 6, 1040, 192, 256, 2)),
    ("latent_block", (1, 1, 40001, 272, 4, 48, 128, 128, 2)),
    ("experts_block", (1, 48, 3, 1, 0, 16, 1)),
    ("experts_block", (1, 1040, 33, 6, 48, 80, 0)),
    ("experts_block", (2, 2896, 8, 2, 0, 2064, 3)),
    ("experts_block", (5, 576, 300, 16, 1040, 48, 61)),
    ("experts_block", (16, 272, 512, 16, 16, 16, 256)),
]
IN_BLOCKS = [
    ("latent_block", (1, 1, 4097, 7168, 16, 1536, 128, 128, 2)),
    ("latent_block", (4, 4, 1025, 384, 7, 128, 128, 128, 1)),
    ("latent_block", (16, 1, 333, 2176, 150, 384, 128, 128, 1)),
    ("experts_block", (1, 7168, 256, 8, 256, 2048, 3)),
    ("experts_block", (3, 2176, 64, 8, 0, 128, 0)),
    ("experts_block", (9, 384, 129, 7, 2176, 384, 37)),
    ("mlp_block", (1, 7168, 2304)),
    ("mlp_block", (11, 2176, 128)),
    ("attention_block", (2, 2, 300, 384, 3, 1, 128, 2)),
]
BLOCKS = [Op(*case, precision) for case in AWKWARD + IN_BLOCKS[:6] for precision in ("bf16", "fp8")]
BLOCKS += [Op(*case, "fp8-block") for case in IN_BLOCKS]
tolerance = partial(block_tolerance, roundings=6)


@pytest.mark.parametrize("op", BLOCKS, ids=str)
def test_blocks_match_float32(op):
    assert block_error(op) < tolerance(op)


@pytest.mark.parametrize("cache_bytes", [1, 2])
def test_ragged_requests_add_only_their_new_entries_and_ignore_unwritten_slots(cache_bytes):
    op = Op("latent_block", (5, 2, 1500, 272, 9, 48, 32, 32, cache_bytes))
    *operands, cache, table, _ = make_operands(op, DEVICE)
    lengths = table.new_tensor([2, 1500, 64, 65, 129])
    expected, _, wanted = reference(op, (*operands, cache, table, lengths))
    past_end = torch.zeros(cache.shape[:2], dtype=torch.int64, device=DEVICE)
    past_end[table] = torch.arange(table.shape[1] * PAGE, device=DEVICE).view(-1, PAGE) - lengths.view(-1, 1, 1)
    cache.view(torch.uint8)[past_end >= -2] = 0xFF
    assert worst_row_error(ops.latent_block(*operands, cache, table, lengths)[0], expected) < 1.5 * tolerance(op)
    new = (past_end >= -2) & (past_end < 0)
    assert torch.equal(cache.float()[past_end < -2], wanted[past_end < -2])
    assert worst_row_error(cache.float()[new], wanted[new]) < tolerance(op)
    assert cache.float()[past_end >= 0].isnan().all()


def deepseek(**changes):
    """DeepSeek-V3's layers, RoPE and routing at a small size, with biases that change the picks."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 640, "intermediate_size": 1152, "moe_intermediate_size": 256, "q_lora_rank": 384}
    sizes |= {"num_attention_heads": 6, "num_key_value_heads": 6, "n_routed_experts": 48, "vocab_size": 2000}
    sizes |= {"num_hidden_layers": 4, "first_k_dense_replace": 1, "initializer_range": 0.03}
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "original_max_position_embeddings": 4096}
    sizes |= {"rope_parameters": yarn | {"mscale": 1.0, "mscale_all_dim": 1.0}, "max_position_embeddings": 163840}
    config = transformers.DeepseekV3Config(**sizes | changes, experts_implementation="eager")
    torch.manual_seed(0)
    with DEVICE:
        model = transformers.DeepseekV3ForCausalLM(config).requires_grad_(False)
    for weight in model.parameters():
        weight.copy_((weight if weight.dim() > 1 else 0.5 + torch.rand_like(weight)).bfloat16())
    for layer in model.model.layers[config.first_k_dense_replace :]:
        layer.mlp.gate.e_score_correction_bias.normal_(0, 0.1)
    return model.eval()


def median_row_error(out, expected):
    """Any rounding makes a few tokens pick another expert, which says nothing of the arithmetic."""
    return float(((out.float() - expected).norm(dim=-1) / expected.norm(dim=-1)).median())


@pytest.mark.parametrize(("experts", "groups", "top_groups", "top_k"), [(256, 8, 4, 8), (21, 7, 2, 5), (384, 1, 1, 8)])
def test_gpus_that_share_the_experts_sum_to_the_layer_of_transformers(experts, groups, top_groups, top_k):
    routing = {"n_routed_experts": experts, "n_group": groups, "topk_group": top_groups, "num_experts_per_tok": top_k}
    model = deepseek(num_hidden_layers=1, first_k_dense_replace=0, **routing)
    (ours,), (theirs,) = Decoder.from_transformers(model).layers, model.model.layers
    x, (router, up, down, shared, _), total = torch.randn(16, 640, device=DEVICE).bfloat16(), ours.mlp, 0
    for first, end in ((0, 5), (5, 6), (6, experts)):
        own = Matrix(up.weight[first:end]), Matrix(down.weight[first:end])
        program = Program(16, DEVICE, 1e-6)
        out = add_experts(
            program, Stream(x), ours.mlp_gain, ExpertWeights(router, *own, None if first else shared, first)
        )
        program.run()
        total += out.x.float()
    # With the input rounded alike, the picks are the same.
    expected = theirs.mlp(theirs.post_attention_layernorm(x.float()).bfloat16().float()[None])[0]
    assert worst_row_error(total, expected) < 0.01


def test_equal_and_nan_logits_still_pick_top_k_experts():
    op = Op("experts_block", (2, 64, 40, 3, 0, 16, 6))
    x, residual, gain, router, _, up, _, down, *_ = make_operands(op, DEVICE)
    normed = plain.add_norm(x.float(), residual, gain, torch.float32)[0]
    expected = sum(plain.swiglu(normed @ up[n].float().T, torch.float32) @ down[n].float().T for n in range(3)) / 3
    x[1] = torch.nan
    program = Program(2, DEVICE, plain.NORM_EPSILON)
    out = add_experts(
        program, Stream(x, residual), gain, ExpertWeights(Router(0 * router, 3), Matrix(up), Matrix(down))
    )
    program.run()
    assert relative_error(out.x[0], expected[0]) < 0.01 and out.x[1].isnan().all()


@pytest.mark.parametrize(
    ("changes", "requests", "new_tokens", "length"),
    [
        ({}, 1, 1, 200),
        ({"rope_interleave": False, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}, 4, 4, 200),
        ({"num_hidden_layers": 33, "first_k_dense_replace": 30, "initializer_range": 0.02}, 2, 3, 30),
    ],
)
def test_logits_are_as_near_to_float32_as_those_of_transformers_in_bf16(changes, requests, new_tokens, length):
    model = deepseek(**changes)
    tokens = torch.randint(2000, (requests, length), device=DEVICE)
    expected, logits = model(tokens).logits, decode(Decoder.from_transformers(model), tokens, new_tokens)
    rounded = in_bf16(model)(tokens).logits
    ours, theirs = median_row_error(logits, expected), median_row_error(rounded, expected)
    whole = f"{relative_error(logits, expected):.4f} and {relative_error(rounded, expected):.4f}"
    print(f"error of the logits: median {ours:.4f}, and {theirs:.4f} by transformers in BF16; in all {whole}")
    assert ours < 1.2 * theirs < 0.1
    assert relative_error(logits, expected) < 2 * relative_error(rounded, expected)


def test_block_scaled_weights_give_the_logits_of_the_same_weights_in_float32():
    model = deepseek()
    for name, weight in model.model.layers.named_parameters():
        if weight.dim() > 1 and not name.endswith(("gate.weight", "kv_b_proj.weight")):
            weight.copy_(quantize_weights(weight).widened())
    tokens = torch.randint(2000, (2, 140), device=DEVICE)
    error = median_row_error(decode(Decoder.from_transformers(model, FP8), tokens, 2), model(tokens).logits)
    print(f"error of the logits in FP8: median {error:.4f}")
    assert error < 0.025


@pytest.mark.parametrize(("dtype", "requests"), [(torch.bfloat16, 1), (FP8, 1), (torch.bfloat16, 5), (FP8, 16)])
def test_a_thousand_replays_give_the_same_bits(dtype, requests):
    assert_decoder_replays_agree(Decoder.from_transformers(deepseek(hidden_size=2304), dtype), dtype, requests)
