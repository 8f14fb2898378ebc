"""The keys of a specification, and for each the values that a search may try, from the best to the worst."""

from collections.abc import Sequence
from dataclasses import dataclass

from fabricsim.packet.hardware import Hardware
from fabricsim.spec.errors import InputError, suggest
from fabricsim.spec.scenario import Scenario
from fabricsim.study.parameters import Parameter, parameters_of

PACKING = "fabric.framing.commands_per_packet"

# Values for each doubling: times and rates are found to 2%, and the rest to 9%.
_FINE, _COARSE = 32, 8
# Doublings from the fabric's own value.
_BETTER, _WORSE, _MUCH_WORSE = 4, 6, 12
_SMALL_BYTES = 2**18
_ERROR_RATES = {
    # Past 1e-4 the errors that FEC lets through rise steeply, and by 1.6e-3 it mends next to nothing.
    "ber": [0, *(10 ** (step / 4) for step in range(-48, -16)), *(1e-4 * 2 ** (step / 8) for step in range(33))],
    "frame_loss": [0, *(10 ** (step / 8) for step in range(-96, -7))],
}
# Beside times and error rates, the attributes that do harm as they grow, with a size to start from where they are 0.
_COSTS = {"length_m": 1, "burst": 0.01, "oversubscription": 1, "gpus_per_nic": 1}
_COSTS |= dict.fromkeys(("overhead_bytes", "command_bytes", "packed_command_bytes", "load_header_bytes"), 8)
_COSTS |= dict.fromkeys(("request_bytes", "response_bytes", "ack_bytes", "signal_bytes"), 8)
_COSTS |= dict.fromkeys(("min_wire_bytes", "pad_to_bytes"), 8)
# An endpoint with no limit starts from this many times the bytes that line rate needs.
_AMPLE = 64


@dataclass(frozen=True)
class Candidates:
    key: str
    # As `--set` takes them, and in the spec's units.
    texts: list[str]
    values: list[float]
    # The place of the fabric's own value, and that value in words.
    own: int
    own_text: str
    # The places in about one doubling.
    stride: int
    is_upper_bound: bool
    is_error_rate: bool

    @property
    def last(self) -> int:
        return len(self.values) - 1

    def headroom(self, place: int) -> float | None:
        """How many times worse than its own the value at `place` is. None where either is 0."""
        own, value = self.values[self.own], self.values[place]
        if own == value:
            return 1.0
        return (value / own if self.is_upper_bound else own / value) if own and value else None


def default_keys(scenario: Scenario) -> list[str]:
    errors = "ber" if scenario.topology.fabric.link.frame_loss is None else "frame_loss"
    keys = ["fabric.switch.latency", "fabric.link.rate", "fabric.endpoint.outstanding", PACKING, "fabric.switch.buffer"]
    return [*keys, f"fabric.link.{errors}"]


def _unstated(scenario: Scenario, key: str) -> tuple[float, str]:
    """A value to start from, and what to call it, for a key that the topology leaves out."""
    hardware = Hardware(scenario.system)
    name, _, inner = key.partition(".")
    for network, sizing in zip(hardware.wiring.networks, hardware.sizings, strict=True):
        if network.name == name and inner in sizing.defaults:
            return sizing.defaults[inner], "{}, sized from the fabric"
        if network.name == name and inner == "endpoint.outstanding":
            return _AMPLE * max(sizing.line_rate_bytes, _SMALL_BYTES), "no limit"
        is_clean = not (network.fabric.link.ber or network.fabric.link.frame_loss)
        if network.name == name and inner in ("link.ber", "link.frame_loss") and is_clean:
            return 0, "{}"
    raise InputError(f"--vary: {key} has no value to start from; give it one in {scenario.topology.name}")


def _around(value: float, fewer: int, more: int, stride: int) -> list[float]:
    return [value * 2 ** (step / stride) for step in range(-fewer * stride, more * stride + 1) if step]


def _others(key: str, parameter: Parameter, own: float) -> tuple[list[float], int, bool]:
    """Values beside its own, how many make a doubling, and whether the larger ones are worse."""
    attribute = parameter.attribute
    if attribute in _ERROR_RATES:
        return _ERROR_RATES[attribute], _COARSE, True
    if attribute.endswith("_ps"):
        return [0, *_around(own or 100_000, _BETTER, _MUCH_WORSE, _FINE)], _FINE, True
    if attribute in _COSTS:
        return _around(own or _COSTS[attribute], _BETTER, _WORSE, _COARSE), _COARSE, True
    if not own:
        raise InputError(f"--vary: {key} is 0, which gives no value to start from; give it one in the topology")
    if attribute.endswith(("_Bps", "_flops")):
        return _around(own, _WORSE, _BETTER, _FINE), _FINE, False
    # A framing that does not pack has no size for a packed command, so more of them would come free.
    better = 0 if key == PACKING and own == 1 else _BETTER
    worse = _MUCH_WORSE if parameter.is_count or own >= _SMALL_BYTES else _WORSE
    return [value for value in _around(own, worse, better, _COARSE) if value >= parameter.whole], _COARSE, False


def candidates_of(scenario: Scenario, keys: Sequence[str]) -> list[Candidates]:
    parameters, found = parameters_of(scenario.topology), []
    for key in dict.fromkeys(keys):
        if not isinstance(key, str) or key not in parameters:
            raise InputError(f"--vary: '{key}' is not a number in {scenario.topology.name}; {suggest(key, parameters)}")
        parameter = parameters[key]
        own, words = _unstated(scenario, key) if parameter.value is None else (parameter.value, "{}")
        others, stride, is_upper_bound = _others(key, parameter, own)
        # Three digits keep a specification readable, and a link's rate is written in bits.
        scale = 8 if parameter.text(own).endswith("b/s") else 1
        rounded = (float(f"{value * scale:.3g}") / scale for value in others)
        by_text = {parameter.text(value): round(value) if parameter.whole else value for value in rounded}
        by_text = {text: value for text, value in by_text.items() if value != own} | {parameter.text(own): own}
        texts = sorted(by_text, key=by_text.__getitem__, reverse=not is_upper_bound)
        place, values = texts.index(parameter.text(own)), [by_text[text] for text in texts]
        own_text, is_error_rate = words.format(texts[place]), parameter.attribute in _ERROR_RATES
        found.append(Candidates(key, texts, values, place, own_text, stride, is_upper_bound, is_error_rate))
    return found
