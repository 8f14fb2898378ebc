"""The `hash_ids` of a file of requests: how many tokens of a prompt each one names."""

import re
from collections.abc import Hashable, Sequence
from pathlib import PurePath

import numpy as np

from fabricsim.files.columns import Account
from fabricsim.files.csv_files import CsvFile
from fabricsim.runtime.serving.cache import Ints
from fabricsim.spec.errors import InputError

Hashes = list[Sequence[Hashable]]

# Mooncake's.
USUAL_BLOCK_TOKENS = 512
# Real traces have a few rows whose ids were cut or padded.
_MOST = 0.9
_NAME = re.compile(r"""[^\s,;|()\[\]{}"']+""")


def hashes_in(cell: str) -> Sequence[Hashable]:
    """Of such as `[1, 2]` or `1 2`."""
    return _NAME.findall(cell)


def _stated(table: CsvFile, rows: Ints) -> int | None:
    if "block_tokens" not in table.cells:
        return None
    sizes = np.array(table.counts("block_tokens"))[rows]
    for row in rows[(sizes != sizes[0]) | (sizes == 0)][:1]:
        raise table.error(
            row, "block_tokens", "must be the same in every row, and above 0; give each size its own file"
        )
    return int(sizes[0])


def block_tokens_of(
    table: CsvFile, rows: Ints, prompts: Ints, hashes: Hashes, given: int | None, account: Account
) -> int:
    """The size that the user or the file states, or else the one that gives each prompt as many ids as it has."""
    counts = np.array(list(map(len, hashes)))
    prompts, counts = prompts[counts > 0], counts[counts > 0]

    def fits(size: int) -> float:
        """Some traces name a last block that is partly filled, and some do not."""
        return float(max(np.mean(counts == -(-prompts // size)), np.mean(counts == prompts // size)))

    def overflows(size: int) -> bool:
        return bool(np.mean(counts <= -(-prompts // size)) < _MOST)

    name, title, option = PurePath(table.label).name, table.title("hashes"), "--set requests.block_tokens=N"
    example = f"{counts[0]:,} for {prompts[0]:,} tokens"
    if not (size := given or _stated(table, rows)):
        round_sizes = sorted((2**power for power in range(17)), key=lambda each: abs(each - USUAL_BLOCK_TOKENS))
        # The longest prompts leave the least room, whichever way a last block is counted.
        longest = counts >= np.percentile(counts, 90)
        ratios = prompts[longest] / counts[longest]
        others = {
            int(np.ceil(np.median(ratios))),
            int(np.median(ratios)),
            int(np.ceil(ratios.max())),
            int(ratios.min()),
        }
        fitting = [each for each in (*round_sizes, *sorted(others)) if each and fits(each) >= _MOST]
        size = USUAL_BLOCK_TOKENS if USUAL_BLOCK_TOKENS in fitting else max(fitting, key=fits, default=0)
        if size > USUAL_BLOCK_TOKENS:
            doubt = (
                f"read as blocks of {size:,} tokens, as it has {example}; if they name only a prompt's start, {option}"
            )
            account.warnings.append(f"{name}: {title} was {doubt}")
        size = size or USUAL_BLOCK_TOKENS
    if overflows(size):
        problem = f"too many for blocks of {size:,} tokens, such as {example}"
        raise InputError(f"{table.label}: {title}: {problem}; give the size with {option}")
    if (share := fits(size)) < _MOST:
        problem = f"in blocks of {size:,} tokens, {title} names only the start of {1 - share:.0%} of the prompts"
        account.warnings.append(f"{name}: {problem}, and their rest is not shared; for another size, {option}")
    return size
