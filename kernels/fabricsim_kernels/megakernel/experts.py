"""A layer of experts as instructions: the norm, the router, the shared expert, and this GPU's routed ones."""

from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor

from fabricsim.compute.fusion import MAX_EXPERTS, MAX_TOP_K
from fabricsim.spec.base import KeyProblem
from fabricsim.spec.errors import InputError
from fabricsim.spec.experts import check_routing
from fabricsim_kernels.megakernel.program import Flag, Kind, Program, Routing
from fabricsim_kernels.megakernel.projections import BF16, Matrix, Stream, add_norm, check_matrix, require
from fabricsim_kernels.megakernel.schedule import HALF_TILE, Shares, deal

_MAX_GROUPS = 32


class Router(NamedTuple):
    """Without a `bias`, a token's gates are the softmax of its best logits.

    With one, they are DeepSeek-V3's: sigmoids, chosen with the bias added from the `top_groups` whose best two have
    the highest sums, and divided by their sum.
    """

    # [experts, hidden] in BF16.
    weight: Tensor
    top_k: int
    # [experts] in float32.
    bias: Tensor | None = None
    groups: int = 1
    top_groups: int = 1
    gate_scale: float = 1.0


class ExpertWeights(NamedTuple):
    router: Router
    # [this GPU's experts, 2 x width, hidden] with the gates first, and [those, hidden, width].
    up: Matrix
    down: Matrix
    # Its up and down.
    shared: tuple[Matrix, Matrix] | None = None
    # Picks of other GPUs' experts add nothing here.
    first_expert: int = 0


def _routing(program: Program, hidden: int, weights: ExpertWeights) -> Routing:
    router, experts, own = weights.router, len(weights.router.weight), len(weights.up.weight)
    require(program, "router", router.weight, (experts, hidden), BF16)
    if router.bias is not None:
        require(program, "the router's bias", router.bias, (experts,), (torch.float32,))
    if experts > MAX_EXPERTS or not 1 <= router.top_k <= MAX_TOP_K or not 1 <= router.groups <= _MAX_GROUPS:
        limits = f"{MAX_EXPERTS} experts in {_MAX_GROUPS} groups, with a top_k of 1 to {MAX_TOP_K}"
        raise InputError(f"the megakernel takes up to {limits}, not {experts}, {router.groups} and {router.top_k}")
    try:
        check_routing(experts, router.top_k, router.groups, router.top_groups)
    except KeyProblem as problem:
        raise InputError(f"router: {problem.key}: {problem}") from None
    if router.top_groups < router.groups and (router.bias is None or experts < 2 * router.groups):
        raise InputError("router: groups: need a bias, which may be zeros, and at least two experts each")
    if not 0 <= weights.first_expert <= experts - own:
        raise InputError(f"first_expert: {own} experts from {weights.first_expert} on are not among the {experts}")
    sizes = experts, router.top_k, router.groups, router.top_groups, weights.first_expert, own
    return Routing(*sizes, router.gate_scale)


def _check(program: Program, hidden: int, weights: ExpertWeights) -> None:
    pairs = [("experts", (len(weights.up.weight),), weights.up, weights.down)]
    for name, experts, up, down in pairs + ([("shared expert", (), *weights.shared)] if weights.shared else []):
        width = down.weight.shape[-1]
        check_matrix(program, f"{name} down", down, *experts, hidden, width)
        check_matrix(program, f"{name} up", up, *experts, 2 * width, hidden)
        if up.feeding != weights.up.feeding:
            raise InputError(f"{name} up is {up.weight.dtype}, but must be as the experts', {weights.up.weight.dtype}")


def add_experts(program: Program, stream: Stream, gain: Tensor, weights: ExpertWeights) -> Stream:
    """Every SM joins in every instruction, since only the GPU knows where the work will fall."""
    tokens, hidden, sms, (router, up, down, shared, _) = program.tokens, len(gain), program.sms, weights
    _check(program, hidden, weights)
    routing = _routing(program, hidden, weights)
    if program.routing.experts and program.routing != routing:
        raise InputError("the layers of one program must route alike, and hold the same experts")
    program.routing = routing

    def add(name: str, flags: Flag, shares: Shares, x: Tensor | None, out: Tensor, matrix: Matrix, waits: bool) -> None:
        shares, columns = shares._replace(workers=sms), matrix.weight.shape[-1]
        program.add(name, Kind.PROJECT, flags | matrix.flags, shares, columns, x, out, *matrix, waits=waits)

    normed, total = add_norm(program, "experts", stream, gain, up.feeding, sms)
    logits = program.buffer("router", tokens, routing.experts, dtype=torch.float32)
    out = program.buffer("experts", tokens, hidden)
    # The router takes the SMs that the shared expert leaves, and both wait only for the norm.
    shared_shares = deal(shared[1].weight.shape[1], sms, HALF_TILE) if shared else Shares(0, 0, 0)
    router_shares = deal(routing.experts, max(sms - shared_shares.workers, ceil(sms / 2)))
    flags = Flag.FLOAT_OUT | Flag.BACKWARDS | (Flag.FP16_IN if up.feeding else Flag.NONE)
    add("router", flags, router_shares, normed, logits, Matrix(router.weight), waits=True)
    if shared:
        gated = program.buffer("shared expert up", tokens, shared_shares.units)
        add("shared expert up", Flag.GATED | shared[1].feeding, shared_shares, normed, gated, shared[0], waits=False)
    program.add("route", Kind.ROUTE, Flag.NONE, Shares(sms, tokens, tokens), routing.experts, logits, None, router.bias)
    if shared:
        # The first weights of the routed experts arrive meanwhile.
        add("shared expert down", Flag.NONE, shared[1].deal(hidden, sms), gated, out, shared[1], waits=False)
    width, most_read = down.weight.shape[-1], min(routing.own_experts, tokens * routing.top_k)
    gated = program.buffer("experts up", max(1, most_read), tokens, width)
    flags = Flag.GATED | Flag.EACH_EXPERT | down.feeding
    add("experts up", flags, Shares(sms, width, 0), normed, gated, up, waits=False)
    flags = Flag.ALL_EXPERTS | (Flag.ADDS if shared else Flag.NONE)
    add("experts down", flags, down.deal(hidden, sms), gated, out, down, waits=True)
    return Stream(out, total)
