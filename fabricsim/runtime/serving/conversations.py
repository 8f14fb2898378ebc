"""Sending the turns of conversations, each once the one before is answered."""

from collections.abc import Callable, Generator
from typing import Any

import simpy

from fabricsim.runtime.serving.cache import Context
from fabricsim.runtime.serving.requests import Request, RequestLoad

_Process = Generator[simpy.Event, Any, None]
# Runs a request with this prompt, and returns its context with the answer.
Serve = Callable[[Request, Context], Generator[simpy.Event, Any, Context]]


def converse(env: simpy.Environment, load: RequestLoad, serve: Serve) -> Callable[[Request], _Process]:
    """What runs a first turn and all that follow it. A turn is sent even if the one before failed."""
    start_ps, awaited = int(env.now), load.awaited
    answers = {index: env.event() for others in awaited.values() for index in others}

    def run(request: Request, *before: Context) -> _Process:
        prompt = load.prompt(request, *before)
        answered = yield from serve(request, prompt)
        if request.index in answers:
            answers[request.index].succeed()
        if turns := load.next_turns(request):
            yield env.all_of([env.process(follow(turn, delay_ps, answered, prompt)) for turn, delay_ps in turns])

    def follow(request: Request, delay_ps: int, *before: Context) -> _Process:
        yield env.timeout(max(delay_ps, start_ps + request.arrival_ps - int(env.now)))
        if request.index in awaited:
            yield env.all_of([answers[index] for index in awaited[request.index]])
        yield from run(request, *before)

    return run
