"""What `vllm bench serve --save-result` writes. SGLang's `bench_serving` has the same keys."""

import math
from collections.abc import Iterable
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from fabricsim.files.json_files import parse_record, starts_as_json
from fabricsim.spec.errors import InputError

_Count = Annotated[int, Field(ge=0, le=2**53)]


def holds_bench_results(text: str) -> bool:
    return starts_as_json(text) and ('"total_input_tokens"' in text or '"input_lens"' in text)


def is_bench_result(record: dict[str, Any]) -> bool:
    return isinstance(record.get("input_lens"), list) or {"completed", "total_input_tokens"} <= record.keys()


class BenchResult(BaseModel):
    model_config = ConfigDict(defer_build=True)

    completed: _Count = 0
    total_input_tokens: _Count = 0
    total_output_tokens: _Count = 0
    # Only with --save-detailed. A request that failed has no output.
    input_lens: list[_Count] = []
    output_lens: list[_Count] = []
    start_times: list[float] = []
    request_rate: float | None = Field(default=None, gt=0)
    # The shape of the gamma distribution of the gaps, so a higher one is steadier.
    burstiness: float | None = Field(default=None, ge=1 / 900)
    max_concurrency: _Count | None = None

    @classmethod
    def of(cls, place: str, record: dict[str, Any]) -> Self:
        # SGLang writes this for a run that took its times from a trace.
        record = record | ({"request_rate": None} if record.get("request_rate") == "trace" else {})
        return parse_record(cls, place, record, "give the file as the benchmark saved it")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.output_lens) != len(self.input_lens) or len(self.start_times) not in (0, len(self.input_lens)):
            raise ValueError("input_lens, output_lens and start_times differ in length")
        if not (any(self.output_lens) or (self.completed and self.total_output_tokens)):
            raise ValueError("no request completed with any output")
        return self

    @property
    def pace(self) -> tuple[float, float] | None:
        """Requests a second, and the deviation of their gaps over the mean. None if all were sent at once."""
        if not self.request_rate or math.isinf(self.request_rate):
            return None
        return self.request_rate, (self.burstiness or 1) ** -0.5

    @property
    def means(self) -> tuple[int, int, int]:
        """The requests that completed, with their mean prompt and output."""
        count, prompts, outputs = self.completed, self.total_input_tokens, self.total_output_tokens
        if done := [pair for pair in zip(self.input_lens, self.output_lens, strict=True) if pair[1]]:
            count, prompts, outputs = len(done), sum(pair[0] for pair in done), sum(pair[1] for pair in done)
        return count, round(prompts / count), round(outputs / count)

    def lengths(self, most: int, place: str) -> Iterable[tuple[int, int]]:
        """Each request's prompt and output."""
        count, prompt, output = self.means
        if count > most:
            raise InputError(f"{place}: holds more than the limit of {most:,} requests; give a shorter run")
        return zip(self.input_lens, self.output_lens, strict=True) if self.input_lens else [(prompt, output)] * count
