"""Which steps an engine runs from captured graphs, and the padding that those need.

Padding passes through the dense kernels and the collectives. It attends to nothing, and is routed to no expert.
"""

from functools import lru_cache

import numpy as np

from fabricsim.compute.attention.base import new_tokens_of
from fabricsim.compute.batch import Step
from fabricsim.spec.serving import Engine
from fabricsim.spec.units import ceil_div
from fabricsim.topology.plane import Ints


@lru_cache(maxsize=2**14)
def _graph_size(sizes: tuple[int, ...], tokens: int) -> int:
    """The smallest graph that holds them. Past the last that is listed, sizes go on in the same steps."""
    *_, before, last = listed = (0, *sizes)
    if tokens <= last:
        return next(size for size in listed if size >= tokens)
    return last + ceil_div(tokens - last, last - before) * (last - before)


def is_eager(engine: Engine, step: Step) -> bool:
    """One rank without a graph makes all launch kernel by kernel."""
    if not engine.graphs:
        return True
    for rank, chunks in step.chunks.items():
        if step.decode_tokens.item(rank) + new_tokens_of(chunks) > engine.graph_tokens:
            return True
    if engine.graph_sequences and step.sequences.max() > engine.graph_sequences:
        return True
    sizes = () if engine.pad_to_graph else set(step.sequences.tolist())
    return any(_graph_size(engine.graph_sizes, size) != size for size in sizes)


def padded(engine: Engine, tokens: Ints) -> Ints:
    """Each data-parallel rank's tokens in a step that runs from a graph."""
    to_graph = engine.pad_to_graph and engine.graph_sizes != (1,)
    if engine.pad_ranks:
        most = max(tokens.tolist())
        return np.array([_graph_size(engine.graph_sizes, most) if to_graph else most]).repeat(len(tokens))
    return np.array([_graph_size(engine.graph_sizes, each) for each in tokens.tolist()]) if to_graph else tokens
