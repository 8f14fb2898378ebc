"""At the packet fidelity, telling the owner of an operation that its data is lost, in place of ending the run."""

from functools import partial

import simpy

from fabricsim.network.interface import OnLoss
from fabricsim.packet.engine import Engine, Flight
from fabricsim.packet.losses import find_lost, write_off
from fabricsim.packet.stalls import name_stall


class PacketLosses:
    def __init__(self, env: simpy.Environment, engine: Engine) -> None:
        self._env, self._engine = env, engine
        self._watched: dict[Flight, tuple[tuple[int, ...], OnLoss]] = {}
        # Whoever last watched each GPU. A store's answer may be lost after its operation is over.
        self._of_gpu: dict[int, OnLoss | None] = {}

    def watch(self, flight: Flight, gpus: tuple[int, ...], on_loss: OnLoss) -> None:
        self._engine.on_loss = self._take
        self._watched[flight] = gpus, on_loss
        self._of_gpu |= dict.fromkeys(gpus, on_loss)

    def forget(self, flight: Flight) -> None:
        self._watched.pop(flight, None)

    def cancel(self, flight: Flight) -> None:
        """Nobody needs the answers to what it has sent."""
        self._engine.cancel(flight)
        if flight in self._watched:
            self._of_gpu |= dict.fromkeys(self._watched.pop(flight)[0])

    def _take(self) -> bool:
        """Returns whether anyone is told. They hear of it when SimPy's clock has reached the core's."""
        engine, flights, answers = self._engine, dict[Flight, None](), dict[tuple[int, ...], None]()
        for messages, gpus in find_lost(engine.core):
            flights |= dict.fromkeys(flight for message in messages if (flight := engine.flight_of(message)))
            if gpus and not messages:
                answers[gpus] = None
        if not (flights.keys() <= self._watched.keys() and all(gpus[0] in self._of_gpu for gpus in answers)):
            raise engine.stall()
        told = [self._watched[flight] for flight in flights]
        told += [(gpus, on_loss) for gpus in answers if (on_loss := self._of_gpu[gpus[0]])]
        if told:
            heard = self._env.timeout(max(0, engine.now_ps - int(self._env.now)))
            # Answers may be lost by the thousand, and saying who waits for what is slow.
            reason = str(engine.stall()) if flights else name_stall(engine.hardware, engine.memory)
            heard.callbacks += [partial(_tell, on_loss, gpus, reason) for gpus, on_loss in told]
        for flight in flights:
            self.cancel(flight)
        write_off(engine.memory)
        return bool(told)


def _tell(on_loss: OnLoss, gpus: tuple[int, ...], reason: str, _: simpy.Event) -> None:
    on_loss(gpus, reason)
