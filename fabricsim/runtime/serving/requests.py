"""The requests of a run: their lengths, their arrivals and the prefixes that they share."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np

from fabricsim.runtime.serving.cache import Context, Ints
from fabricsim.runtime.serving.request_files import Rows, read_requests
from fabricsim.spec.document import Document
from fabricsim.spec.serving import Lengths, Requests
from fabricsim.spec.strategy import MAX_TOKENS
from fabricsim.spec.units import PS_PER_S

# Picoseconds in 64 bits last 106 days.
MAX_SPAN_S = 60 * 86400


@dataclass(eq=False)
class Outage:
    """One stop of one replica."""

    replica: str
    start_ps: int
    # "gpu", "cut off" or "data lost"; the same in a sentence; and all that is known of it.
    kind: str
    cause: str
    details: str
    # None if it is never back.
    end_ps: int | None = None
    # The GPUs that it came back on and had not had before.
    spares: list[int] = field(default_factory=list)
    # The requests that were under way on it.
    failed: list[int] = field(default_factory=list)
    retried: list[int] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Request:
    """One request, with the record of what all its calls did."""

    index: int
    prompt_tokens: int
    answer_tokens: int
    arrival_ps: int = 0
    # Of its first call, from the scheduler to admission.
    queue_ps: int | None = None
    first_token_ps: int | None = None
    finish_ps: int | None = None
    rejected: bool = False
    failed: Outage | None = None
    retries: int = 0
    replica: int = -1
    calls: int = 0
    output_tokens: int = 0
    prefill_tokens: int = 0
    cached_tokens: int = 0
    moved_tokens: int = 0
    preemptions: int = 0
    # Over its calls, after the first token of each.
    decode_ps: int = 0
    decode_tokens: int = 0
    # Between two outputs of one call.
    longest_gap_ps: int | None = None
    # False during the warm-up.
    timed: bool = True

    @property
    def is_over(self) -> bool:
        """Whether its calls from now on do nothing."""
        return self.rejected or self.failed is not None

    def lose(self, outage: Outage, most_retries: int) -> None:
        """Work of its own went with a replica. All its calls that one outage takes count as one retry."""
        if self.is_over or (most_retries and self.index in outage.retried):
            return
        if self.retries < most_retries:
            self.retries += 1
            outage.retried.append(self.index)
        else:
            self.failed = outage
            outage.failed.append(self.index)

    def note_gap(self, gap_ps: int) -> None:
        if gap_ps:
            self.longest_gap_ps = max(gap_ps, self.longest_gap_ps or 0)

    def note(self, replica: int, tokens: int, first_token_ps: int, finish_ps: int) -> None:
        """A call has ended."""
        self.replica = replica
        self.first_token_ps = min(first_token_ps, self.first_token_ps or first_token_ps)
        self.output_tokens += tokens
        self.decode_tokens += tokens - 1
        self.decode_ps += finish_ps - first_token_ps


class RequestLoad:
    def __init__(self, spec: Requests, document: Document, seed: int) -> None:
        # A stream each, so that changing one key leaves the other draws as they were.
        prompts, outputs, gaps = np.random.default_rng(seed).spawn(3)
        if spec.file:
            rows = read_requests(spec.file, spec.columns, spec.block_tokens, spec.history)
        else:
            assert spec.count and spec.prompt_tokens and spec.output_tokens
            rows = Rows(_draw(spec.prompt_tokens, spec.count, prompts), _draw(spec.output_tokens, spec.count, outputs))
        self.notes, self.warnings = list(rows.account.notes), list(rows.account.warnings)
        if rows.turns:
            rows = replace(rows, prompt_tokens=rows.turns.prompt_tokens)
        count = min(spec.count or len(rows.prompt_tokens), len(rows.prompt_tokens))
        if count < (spec.count or 0):
            self.warnings.append(f"requests.count is {spec.count:,}, but the file holds only {count:,} requests")
        if (short := (rows.prompt_tokens[:count] < spec.shared_tokens).mean()) > 0.25:
            self.warnings.append(
                f"{short:.0%} of the prompts are shorter than requests.shared_tokens, and share nothing"
            )
        if spec.warmup >= count:
            raise document.error("requests.warmup", f"leaves none of the {count:,} requests; lower it")
        if rows.arrival_s is not None and (spec.concurrency or spec.rate):
            self.notes.append(f"requests.{'rate' if spec.rate else 'concurrency'} replaces the file's times")
        if spec.file and count < len(rows.prompt_tokens):
            self.notes.append(f"requests.count keeps the first {count:,} of {len(rows.prompt_tokens):,} requests")
        self._is_first = rows.turns.after[:count] < 0 if rows.turns else np.ones(count, bool)
        if spec.concurrency:
            rows = replace(rows, arrival_s=None)
        elif pace := (spec.rate, spec.burstiness) if spec.rate else rows.pace:
            # Conversations start at this rate.
            starts_s = _arrivals_s(*pace, int(self._is_first.sum()), gaps)
            rows = replace(rows, arrival_s=starts_s[np.cumsum(self._is_first) - 1] * self._is_first)
        if spec.rate_scale != 1 and rows.arrival_s is None:
            self.warnings.append("requests.rate_scale is not used, as the requests have no times and no rate")
        arrival_s = np.zeros(count) if rows.arrival_s is None else rows.arrival_s[:count] / spec.rate_scale
        if arrival_s.max() > MAX_SPAN_S:
            raise document.error("requests", "arrivals span more than 60 days; raise `rate_scale` or lower `count`")
        arrival_ps = np.rint(arrival_s * PS_PER_S).astype(np.int64).tolist()
        lengths = rows.prompt_tokens[:count].tolist(), rows.output_tokens[:count].tolist()
        self.requests = list(map(Request, range(count), *lengths, arrival_ps))
        self._warmup, self._arrivals_ps, self._hashes = (
            spec.warmup,
            [each.arrival_ps for each in self.requests],
            rows.hashes,
        )
        self._shared = Context(spec.shared_tokens) if spec.shared_tokens else None
        self._blocks: dict[tuple[Context | None, Hashable], Context] = {}
        self._block_tokens, self._turns = rows.block_tokens, rows.turns
        self._next: dict[int, list[tuple[int, int]]] = {}
        if turns := rows.turns:
            waited_s = arrival_s.copy()
            for index in np.flatnonzero(~self._is_first).tolist():
                before, delay_s = int(turns.after[index]), turns.delay_s[index]
                self._next.setdefault(before, []).append((index, round(delay_s * PS_PER_S)))
                waited_s[index] = max(waited_s[index], waited_s[before] + delay_s)
            if waited_s.max() > MAX_SPAN_S:
                raise document.error("requests", "a conversation's waits span more than 60 days; check their unit")

    def start(self) -> None:
        """Clear the records, for a run that may start again at another fidelity."""
        self.requests = [
            Request(each.index, each.prompt_tokens, each.answer_tokens, arrival_ps, timed=each.index >= self._warmup)
            for each, arrival_ps in zip(self.requests, self._arrivals_ps, strict=True)
        ]

    def first_turns(self) -> list[Request]:
        """The requests that wait for no other."""
        return list(compress(self.requests, self._is_first))

    def next_turns(self, request: Request) -> list[tuple[Request, int]]:
        """Those that wait for this one, each with the picoseconds from its end."""
        return [(self.requests[index], delay_ps) for index, delay_ps in self._next.get(request.index, ())]

    @property
    def awaited(self) -> dict[int, list[int]]:
        """For a turn that waits for more than the one before, those others."""
        return self._turns.also_after if self._turns else {}

    def prompt(self, request: Request, *before: Context) -> Context:
        """`before` is the turn before with its answer, and without, for when a strategy answered at greater length."""
        tokens = request.prompt_tokens
        for context in before if self._turns and self._turns.continues[request.index] else ():
            if context.tokens <= tokens:
                return context.extend(tokens - context.tokens)
        prefix = self._shared if self._shared and self._shared.tokens <= tokens else None
        for number, name in enumerate(self._hashes[request.index] if self._hashes else (), start=1):
            end = number * self._block_tokens
            if (prefix.tokens if prefix else 0) < end <= tokens:
                prefix = self._blocks.setdefault((prefix, name), Context(end, prefix))
        return prefix.extend(tokens - prefix.tokens) if prefix else Context(tokens)


def _draw(lengths: Lengths, count: int, random: np.random.Generator) -> Ints:
    longest = lengths.max or MAX_TOKENS
    if lengths.mean is None:
        return random.integers(lengths.min, longest, count, endpoint=True)
    variance = math.log1p(lengths.cv**2)
    drawn = lengths.mean * random.lognormal(-variance / 2, math.sqrt(variance), count)
    return np.clip(np.rint(drawn), lengths.min, longest).astype(np.int64)


def _arrivals_s(per_s: float, burstiness: float, count: int, random: np.random.Generator) -> np.ndarray:
    """Gaps are gamma-distributed; the first request arrives at 0."""
    variance = burstiness**2
    gaps = random.gamma(1 / variance, variance, count - 1) if variance > 1e-12 else np.ones(count - 1)
    return np.concatenate([[0], np.cumsum(gaps / per_s)])
