"""The times of a step's kernels on every GPU. `compute/stage_form.py` lays out their table.

Times have a column for each GPU, or one for all. A data-parallel rank's GPUs are in a row.
"""

from fabricsim.loops.arrays import Floats1, Floats2, Floats3, Ints2, Ints3, Ints4

# The columns of `pieces`, each of which is one phase of one slice of the batch. ROW is in that slice's `phases`, and
# ATTENTION in `attention_kernels`. RUNS is 0 if another slice runs the phase's own kernels for it. The last four are
# its places in `times_ps`. What a piece lacks is NONE.
SLICE, ROW, REPEAT, ATTENTION, RUNS, COUNTED, MORE_GAP_PS, TIME_AT, SHARED_AT, GAP_AT, LAUNCH_AT = range(11)
NONE = -1
# The columns of `phases`.
TIME_PS, KERNELS, SHARED_PS, BYTES = range(4)
# The columns of `experts`: the routed experts' kernels, and the most of the shared expert that they hide.
EXPERT_KERNELS, HIDDEN_PS = range(2)
# The rows of `parts_ps`, which has a column for each draw. All are summed over layers: the slowest rank's kernels
# without routed experts, those experts on each layer's busiest GPU, what that exceeds the mean GPU by, and what
# stragglers add.
OWN, EXPERTS, HOT, STRAGGLERS = range(4)


def _fill(times_ps: Ints4, place: int, rank: int, width: int, time_ps: float) -> None:
    for column in range(rank * width, (rank + 1) * width if place != NONE else 0):
        times_ps[place, 0, 0, column] = time_ps


def steady_times(
    pieces: Ints2,
    phases: list[Ints3],
    experts: Ints2,
    attention_kernels: Ints2,
    factors: Floats1,
    kernel_gap_ps: int,
    launch_ps: int,
    fullest: int,
    times_ps: Ints4,
    own_ps: Floats1,
) -> int:
    """All but attention and routed experts. Adds to each rank's `own_ps`, and returns the `fullest` one's kernels."""
    width, total = times_ps.shape[3] // len(own_ps), 0
    for number in range(len(pieces)):
        piece = pieces[number]
        for rank in range(len(own_ps)):
            phase, factor = phases[piece[SLICE]][rank, piece[ROW]], factors[rank] * piece[RUNS]
            time_ps = (phase[TIME_PS] - min(phase[SHARED_PS], experts[number, HIDDEN_PS])) * factor
            own_ps[rank] += piece[REPEAT] * time_ps
            shared_ps = phase[SHARED_PS] * factor if piece[SHARED_AT] != NONE else 0.0
            kernels = phase[KERNELS] + experts[number, EXPERT_KERNELS]
            kernels += attention_kernels[piece[ATTENTION], rank] if piece[ATTENTION] != NONE else 0
            total += piece[REPEAT] * piece[COUNTED] * kernels if rank == fullest else 0
            _fill(times_ps, piece[TIME_AT], rank, width, time_ps - shared_ps)
            _fill(times_ps, piece[SHARED_AT], rank, width, shared_ps)
            _fill(times_ps, piece[GAP_AT], rank, width, float(kernels * kernel_gap_ps + piece[MORE_GAP_PS]))
            _fill(times_ps, piece[LAUNCH_AT], rank, width, float(kernels * launch_ps))
    return total


def add_attention(
    steady_ps: Ints3,
    decode_ps: Floats2,
    scale: float,
    prompts_ps: Floats1,
    share: float,
    repeat: int,
    times_ps: Ints3,
    own_ps: Floats2,
) -> None:
    """Fills a kernel's [draws, 1, columns] with its `share` of attention, and adds that to [draws, ranks]."""
    draws, ranks = decode_ps.shape
    width = times_ps.shape[2] // ranks
    for draw in range(draws):
        for rank in range(ranks):
            time_ps = (decode_ps[draw, rank] * scale + prompts_ps[rank]) * share
            own_ps[draw, rank] += repeat * time_ps
            for column in range(rank * width, (rank + 1) * width):
                times_ps[draw, 0, column] = steady_ps[0, 0, column] + int(time_ps)


def slowest_rank(steady_ps: Floats1, attention_ps: Floats2, parts_ps: Floats2) -> None:
    for draw in range(len(attention_ps)):
        for rank in range(len(steady_ps)):
            parts_ps[OWN, draw] = max(parts_ps[OWN, draw], steady_ps[rank] + attention_ps[draw, rank])


def add_experts(
    own_ps: Ints3, routed_ps: Floats3, factor: float, rows: Ints3, times_ps: Ints3, parts_ps: Floats2, ratios: Floats2
) -> None:
    """Fills a kernel's [draws, layers, columns], and `ratios` with the busiest expert rank's rows over the mean's.

    `routed_ps` and `rows` are [draws, layers, expert ranks], and `own_ps` is [draws or 1, 1, columns or 1].
    """
    draws, layers, ranks = rows.shape
    width, total_rows = times_ps.shape[2] // ranks, 0
    for rank in range(ranks):
        total_rows += rows[0, 0, rank]
    for draw in range(draws):
        before_ps = own_ps[min(draw, len(own_ps) - 1), 0]
        for layer in range(layers):
            after_ps, busiest_ps, total_ps, most_rows = times_ps[draw, layer], 0, 0, 0
            for rank in range(ranks):
                time_ps = int(routed_ps[draw, layer, rank] * factor)
                busiest_ps, total_ps = max(busiest_ps, time_ps), total_ps + time_ps
                most_rows = max(most_rows, rows[draw, layer, rank])
                after_ps[rank] = time_ps
            # Backwards, since a rank's own column is overwritten only by earlier ranks' GPUs.
            for column in range(len(after_ps) - 1, 0 if width > 1 else len(after_ps), -1):
                after_ps[column] = after_ps[column // width]
            for column in range(len(after_ps)):
                after_ps[column] += before_ps[column] if len(before_ps) > 1 else before_ps[0]
            parts_ps[EXPERTS, draw] += busiest_ps
            parts_ps[HOT, draw] += busiest_ps - total_ps / ranks
            ratios[draw, layer] = most_rows * (ranks / max(1, total_rows))
