"""Which steps an engine runs from captured graphs, and the padding that those need.

Padding passes through the dense kernels and the collectives. It attends to nothing, and is routed to no expert.
"""

import numpy as np

from fabricsim.compute.batch import Step
from fabricsim.spec.serving import Engine
from fabricsim.spec.units import ceil_div
from fabricsim.topology.plane import Ints


def _graph_sizes(engine: Engine, tokens: Ints) -> Ints:
    """The smallest graph that holds each. Past the last that is listed, sizes go on in the same steps."""
    sizes = np.array([0, *engine.graph_sizes])
    last, stride = sizes[-1], sizes[-1] - sizes[-2]
    listed = sizes[np.searchsorted(sizes, np.minimum(tokens, last))]
    return np.asarray(listed + ceil_div(np.maximum(0, tokens - last), stride) * stride)


def is_eager(engine: Engine, step: Step) -> bool:
    """One rank without a graph makes all launch kernel by kernel."""
    if not engine.graphs:
        return True
    tokens = step.tokens
    if any(tokens[rank] > engine.graph_tokens for rank in step.chunks):
        return True
    if engine.graph_sequences and step.sequences.max() > engine.graph_sequences:
        return True
    return not engine.pad_to_graph and bool((_graph_sizes(engine, step.sequences) != step.sequences).any())


def padded(engine: Engine, tokens: Ints) -> Ints:
    """Each data-parallel rank's tokens in a step that runs from a graph."""
    if engine.pad_ranks:
        tokens = np.full_like(tokens, tokens.max())
    return _graph_sizes(engine, tokens) if engine.pad_to_graph and engine.graph_sizes != (1,) else tokens
