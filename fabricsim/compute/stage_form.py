"""The form of one pipeline stage of a step: which ops it has, on which streams, and where their times go.

Layers of one kind run in a row, whatever their real order.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fabricsim.compute.kernel_times import LayerShape, PhaseShape
from fabricsim.compute.overlap import PhaseOps, Streams
from fabricsim.loops.kernels import NONE
from fabricsim.program.form import OPEN, Form, open_collective
from fabricsim.program.program import HOST, Block, Collective, Kernel

if TYPE_CHECKING:
    from fabricsim.compute.step_program import StepBuilder


class Cut(NamedTuple):
    """What a slice of the batch has of each phase."""

    # Its parts of attention and of the routed experts.
    attention_share: float = 1.0
    experts_share: float = 1.0
    # False if the first slice runs the other kernels, and the tensor-parallel collectives, for all.
    runs_rest: bool = True
    # A tile after the first belongs to a kernel that is already running.
    launches: bool = True
    # Whether its kernels, but for the routed experts, need the results of every slice.
    joins: bool = False


class Piece(NamedTuple):
    """One phase of one slice. Its `part` is 0 for the whole batch, which the embedding and the head always take."""

    layer: LayerShape
    phase: PhaseShape
    part: int
    cut: Cut
    # Its layers, among the model's with experts.
    layers: slice
    communicates: bool
    # Whether the shared expert is a kernel of its own, beside the dispatch.
    splits_shared: bool
    # Whether nothing follows its collective until the step is over.
    is_last: bool


def pieces_of(builder: "StepBuilder", stage: int, cuts: tuple[Cut, ...]) -> list[Piece]:
    """In the order in which they run. `cuts` are of slice 1 and on, if the batch is divided."""
    pieces, first, layers = [], builder.first_expert_layers[stage], builder.times.layers(stage)
    overlaps = bool(builder.shard.shared_width) and builder.engine.overlap_shared_experts
    for layer in layers:
        own = slice(first, first + (layer.repeat if layer.kind and layer.kind.experts else 0))
        first, is_last = own.stop, layer is layers[-1] and not layer.kind
        for phase in layer.phases:
            for number, cut in enumerate(cuts, 1) if layer.kind and cuts else [(0, Cut())]:
                exchange = phase.exchange
                communicates = exchange is not None and (cut.runs_rest or exchange.group == "ep")
                splits_shared = overlaps and cut.runs_rest and exchange is not None and exchange.op == "dispatch"
                pieces.append(Piece(layer, phase, number, cut, own, communicates, splits_shared, is_last))
    return pieces


class Places(NamedTuple):
    """Of a piece, in a filled form's times and in its traffic."""

    time: int
    shared: int
    gap: int
    launch: int
    traffic: int


class StageForm:
    def __init__(
        self, builder: "StepBuilder", stage: int, cuts: tuple[Cut, ...], eager: bool, gpu_shares: Sequence[float]
    ) -> None:
        """`gpu_shares` are what each piece's collective takes from the kernels beside it."""
        self._engine, self._eager, self.pieces = builder.engine, eager, builder.pieces(stage, cuts)
        self.times = self._collectives = 0
        ops, self.places = zip(*map(self._ops, self.pieces), strict=True)
        shares = {each.collective: share for each, share in zip(ops, gpu_shares, strict=True)}
        streams, blocks = Streams(shares.__getitem__), []
        for layer in builder.times.layers(stage):
            own = [(piece.phase, each) for piece, each in zip(self.pieces, ops, strict=True) if piece.layer is layer]
            phases = [[each for _, each in slices] for _, slices in groupby(own, lambda pair: pair[0])]
            blocks.append(streams.block(phases, layer.repeat))
        if stage + 1 < len(builder.stages):
            blocks.append(Block([open_collective(after=streams.unawaited, channel="pp")]))
        self.form = Form(builder.pool.stage_gpus, blocks)

        kinds = [
            piece.layer.kind.attention if piece.layer.kind and piece.phase.attention else None for piece in self.pieces
        ]
        self.attentions = [kind for kind in dict.fromkeys(kinds) if kind]
        numbers = [self.attentions.index(kind) if kind else NONE for kind in kinds]
        # The table of `loops/kernels.py`; and the pieces whose times change from step to step.
        self.table = np.array(list(map(self._row, self.pieces, numbers, self.places)), np.int64)
        both = list(zip(self.pieces, self.places, strict=True))
        self.attending = [(number, *each) for number, each in zip(numbers, both, strict=True) if number != NONE]
        self.routing = [(number, *each) for number, each in enumerate(both) if each[0].phase.experts]
        self.launching = [(piece.layer.repeat, places.launch) for piece, places in both if places.launch != NONE]

    def _place(self, is_open: bool) -> int:
        self.times += is_open
        return self.times - 1 if is_open else NONE

    def _ops(self, piece: Piece) -> tuple[PhaseOps, Places]:
        phase, cut, engine = piece.phase, piece.cut, self._engine
        gap = self._place(cut.launches and bool(engine.kernel_gap_ps or engine.collective_gap_ps))
        time, launch, shared = map(self._place, (True, cut.launches and self._eager, piece.splits_shared))
        collective: Collective | None = None
        if piece.communicates and phase.exchange:
            collective, self._collectives = open_collective(channel=phase.exchange.group), self._collectives + 1
        ops = PhaseOps(
            Kernel(name=phase.name, time_ps=OPEN, gap_ps=0 if gap == NONE else OPEN),
            None if launch == NONE else Kernel(name="launch", stream=HOST, id=HOST, time_ps=OPEN),
            collective,
            None if shared == NONE else Kernel(name="shared expert", time_ps=OPEN),
            cut.joins and not phase.experts,
        )
        return ops, Places(time, shared, gap, launch, self._collectives - 1 if collective else NONE)

    def _row(self, piece: Piece, attention: int, places: Places) -> tuple[int, ...]:
        layer, phase, cut = piece.layer, piece.phase, piece.cut
        gap_ps = (
            self._engine.collective_gap_ps if layer.kind and phase.exchange and phase.exchange.op != "all_gather" else 0
        )
        return piece.part, phase.row, layer.repeat, attention, cut.runs_rest, cut.launches, gap_ps, *places[:4]
