"""One layer of a model, and the lists in a model file that say which layers are of which kind."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, NamedTuple, TypeVar

from pydantic import Field

from fabricsim.compute.attention.base import Attention, Width
from fabricsim.compute.attention.block_sparse import BlockSparse
from fabricsim.compute.attention.compressed import Compressed
from fabricsim.compute.attention.grouped import Grouped
from fabricsim.compute.attention.latent import Latent
from fabricsim.compute.attention.sparse_latent import SparseLatent
from fabricsim.compute.attention.state import FixedState
from fabricsim.compute.ops import Precision
from fabricsim.spec.base import KeyProblem, Spec
from fabricsim.spec.ranks import Layers

MAX_LAYERS = 4096

# `attention_in` is all of attention's matrices but its output's. `shared_expert` includes the experts' projections.
Matrices = Literal["attention_in", "attention_out", "mlp", "shared_expert", "experts"]


class NoAttention(Spec):
    kind: Literal["none"]
    layers: Layers | None = None

    measured: ClassVar[bool] = True
    unmeasured: ClassVar[str] = ""


AttentionEntry = Annotated[
    Grouped | Latent | SparseLatent | Compressed | BlockSparse | FixedState | NoAttention, Field(discriminator="kind")
]


class Mlp(Spec):
    kind: Literal["dense", "experts", "none"]
    # By default, all that no other entry names.
    layers: Layers | None = None
    # Of a dense one; by default, the model's.
    width: Width | None = None


class WiderMatrices(Spec):
    """Matrices that are never narrower than `precision`, whatever the workload's."""

    matrices: tuple[Matrices, ...] = Field(min_length=1)
    precision: Literal["bf16", "fp8"] = "bf16"
    # By default, all.
    layers: Layers | None = None


class Layer(NamedTuple):
    attention: Attention | None
    # Of its dense MLP; 0 if it has none.
    width: int
    experts: bool
    narrowest: tuple[tuple[Matrices, Precision], ...]


Entry = TypeVar("Entry", bound=Attention | NoAttention | Mlp)


def by_layer(key: str, entries: Sequence[Entry], defaults: Sequence[Entry]) -> list[Entry]:
    """The entry that names each layer, or else the one that names none, or else the layer's default."""
    named: dict[int | None, Entry] = {}
    for number, entry in enumerate(entries):
        check_within(f"{key}.{number}", entry.layers, len(defaults))
        for layer in entry.layers or (None,):
            if named.setdefault(layer, entry) is not entry:
                twice = "leaves out `layers`" if layer is None else f"names layer {layer}"
                raise KeyProblem(f"{key}.{number}.layers", f"an earlier entry also {twice}; change one of them")
    return [named.get(layer) or named.get(None) or default for layer, default in enumerate(defaults)]


def check_within(key: str, layers: Sequence[int] | None, count: int) -> None:
    if layers and max(layers) >= count:
        raise KeyProblem(f"{key}.layers", f"there is no layer {max(layers)}; number them from 0 to {count - 1}")


def spread(count: int, layers: int) -> list[bool]:
    """Which layers are among `count` that lie evenly."""
    return [layer * count % layers < count for layer in range(layers)]
