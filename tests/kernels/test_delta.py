import pytest
import torch
from kernel_checks import DEVICE, assert_replays_agree, needs_gpu, normal, worst_row_error

from fabricsim_kernels.layer import delta


def inputs(requests, key_heads, heads, key_size, value_size, by_row=False):
    """q, k and v are views of one product, as a layer has them."""
    widths = [key_heads * key_size] * 2 + [heads * value_size]
    parts = zip(normal(requests, sum(widths)).split(widths, 1), (key_heads, key_heads, heads), strict=True)
    log_decay = -torch.rand(requests, heads, *[key_size] * by_row, device=DEVICE)
    return *(x.unflatten(1, (count, -1)) for x, count in parts), log_decay, torch.rand(requests, heads, device=DEVICE)


def test_the_reference_replaces_what_a_key_recalls():
    _, k, v, log_decay, beta = inputs(2, 1, 1, 16, 8)
    out, _ = delta.reference(k, k, v, log_decay, torch.ones_like(beta), normal(2, 1, 16, 8).float())
    assert worst_row_error(out * 16**0.5, v.float()) < 1e-5


@pytest.mark.parametrize("by_row", [False, True])
@pytest.mark.parametrize("shape", [(1, 2, 128, 128), (3, 3, 24, 40)])
def test_steps_follow_the_reference_and_touch_only_their_slots(shape, by_row):
    state, slots = normal(4, *shape[1:]).float(), torch.tensor([3, -1, 1], device=DEVICE)
    expected_state = state.clone()
    for _ in range(2):
        step = inputs(3, *shape, by_row)
        expected, after = delta.reference(*step, expected_state[slots] * (slots >= 0)[:, None, None, None])
        expected_state[slots[::2]] = after[::2]
        assert worst_row_error(delta.gated_delta(*step, state, slots), expected) < 0.004
    torch.testing.assert_close(state, expected_state, rtol=1e-4, atol=1e-5)


def test_the_convolution_step_by_step_is_a_causal_convolution():
    x, weight, slots = normal(6, 2, 600), normal(4, 600), torch.tensor([2, 0], device=DEVICE)
    history = x.new_zeros(3, 3, 600)
    out = torch.stack([delta.convolve(step, weight, history, slots) for step in x])
    whole = torch.nn.functional.conv1d(
        x.float().permute(1, 2, 0).cpu(), weight.float().T[:, None].cpu(), padding=3, groups=600
    )
    assert worst_row_error(out.cpu(), torch.nn.functional.silu(whole[..., :6]).permute(2, 0, 1)) < 0.004
    assert torch.equal(history[2], x[-3:, 0]) and not history[1].any()


def test_a_state_of_another_shape_is_refused():
    with pytest.raises(ValueError, match=r"state is \[1, 2, 8, 16\], but must be \[1, 2, 16, 8\]"):
        delta.gated_delta(
            *inputs(1, 1, 2, 16, 8), normal(1, 2, 8, 16), torch.zeros(1, dtype=torch.int32, device=DEVICE)
        )


@needs_gpu
def test_a_thousand_graph_replays_give_the_same_bits():
    step, slots = inputs(5, 4, 16, 128, 128), torch.arange(5, device=DEVICE)
    state, (x, weight, history) = (
        normal(5, 16, 128, 128).float(),
        (normal(5, 3000), normal(4, 3000), normal(5, 3, 3000)),
    )

    def run():
        states = state.clone(), history.clone()
        return delta.gated_delta(*step, states[0], slots), delta.convolve(x, weight, states[1], slots), *states

    assert_replays_agree(run)
