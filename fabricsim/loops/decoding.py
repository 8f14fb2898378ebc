"""A step's passes over the sequences that are decoding. `batch` has a row for each."""

from fabricsim.loops.arrays import Ints1, Ints2

# The columns of `batch`. RANK is data-parallel, and TIMED is 1 if the sequence's gaps count towards the run's figures.
RANK, LENGTH, END, BLOCKS, DRAFTS, WEIGHTS, TIMED, LAST_OUTPUT_PS, LONGEST_GAP_PS = range(9)
# The rows of `totals`.
SEQUENCES, DECODE_TOKENS, CONTEXT, DRAFTING = range(4)
# The entries of `paging`. From WINDOWS on there are pairs: the most pages that some layers keep, and the blocks of one.
BLOCK_TOKENS, PAGE_BLOCKS, STATE_BLOCKS, WINDOWS = range(4)
# What `book_blocks` does: nothing, book if no rank is short of blocks, or book them anyhow.
ASK, IF_FREE, ANYHOW = range(3)
# The entries of `found`.
TIMED_SEQUENCES, LONGEST_FIRST_PS, WITH_LONGEST_FIRST, SHORTER_FIRSTS, LONGEST_LATER_PS = range(5)


def sum_by_rank(batch: Ints2, totals: Ints2) -> int:
    """Adds to `totals`, which has a column for each rank. Returns the fewest tokens that a sequence still lacks."""
    fewest = 2**62
    for place in range(len(batch)):
        rank, drafts = batch[place, RANK], batch[place, DRAFTS]
        totals[SEQUENCES, rank] += 1
        totals[DECODE_TOKENS, rank] += 1 + drafts
        totals[CONTEXT, rank] += batch[place, LENGTH]
        totals[DRAFTING, rank] += drafts > 0
        fewest = min(fewest, batch[place, END] - batch[place, LENGTH])
    return fewest


def _growth(sequence: Ints1, steps: int, paging: Ints1) -> int:
    tokens = min(sequence[LENGTH] + sequence[DRAFTS] + steps - 1, sequence[END])
    pages = (tokens + paging[BLOCK_TOKENS] - 1) // paging[BLOCK_TOKENS]
    blocks = pages * paging[PAGE_BLOCKS] + paging[STATE_BLOCKS]
    for window in range(WINDOWS, len(paging), 2):
        blocks += min(pages, paging[window]) * paging[window + 1]
    return int(max(blocks - sequence[BLOCKS], 0))


def book_blocks(batch: Ints2, steps: int, paging: Ints1, when: int, free: Ints1, wanted: Ints1) -> int:
    """Fills `wanted` with the blocks that each rank lacks for so many steps. Returns how many ranks are short."""
    wanted.fill(0)
    first, end, short = len(batch), 0, 0
    for place in range(len(batch)):
        growth = _growth(batch[place], steps, paging)
        if growth:
            wanted[batch[place, RANK]] += growth
            first, end = min(first, place), place + 1
    for rank in range(len(free)):
        short += wanted[rank] > max(free[rank], 0)
    if when == ANYHOW or (when == IF_FREE and not short):
        for place in range(first, end):
            batch[place, BLOCKS] += _growth(batch[place], steps, paging)
        for rank in range(len(free)):
            free[rank] -= wanted[rank]
    return short


def note_outputs(batch: Ints2, ends_ps: Ints1, shorter_ps: Ints1, later_ps: Ints1, found: Ints1) -> None:
    """Every sequence has had an output at each of `ends_ps`. Fills `later_ps` with the gaps between those.

    Most timed sequences have the same gap before the first, which is the longest. `shorter_ps` gets the others.
    """
    longest_later_ps = longest_ps = timed = shorter = 0
    for step in range(len(later_ps)):
        later_ps[step] = ends_ps[step + 1] - ends_ps[step]
        longest_later_ps = max(longest_later_ps, later_ps[step])
    for place in range(len(batch)):
        timed += batch[place, TIMED]
        longest_ps = max(longest_ps, (ends_ps[0] - batch[place, LAST_OUTPUT_PS]) * batch[place, TIMED])
    for place in range(len(batch)):
        first_ps = ends_ps[0] - batch[place, LAST_OUTPUT_PS]
        batch[place, LONGEST_GAP_PS] = max(batch[place, LONGEST_GAP_PS], first_ps, longest_later_ps)
        batch[place, LAST_OUTPUT_PS] = ends_ps[len(later_ps)]
        if batch[place, TIMED] and first_ps < longest_ps:
            shorter_ps[shorter] = first_ps
            shorter += 1
    found[TIMED_SEQUENCES], found[LONGEST_FIRST_PS], found[WITH_LONGEST_FIRST] = timed, longest_ps, timed - shorter
    found[SHORTER_FIRSTS], found[LONGEST_LATER_PS] = shorter, longest_later_ps


def lengthen(batch: Ints2, tokens: int, finished: Ints1) -> int:
    """Lengthens every sequence, up to its end. Returns how many are there, and `finished` gets them, the last first."""
    count = 0
    for place in range(len(batch) - 1, -1, -1):
        batch[place, LENGTH] = min(batch[place, LENGTH] + tokens, batch[place, END])
        if batch[place, LENGTH] == batch[place, END]:
            finished[count] = place
            count += 1
    return count
