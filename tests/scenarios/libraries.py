"""The keys that replay and serving share: the communication library, and the load on experts."""

from fabricsim.spec.library import ALGORITHMS, OPERATIONS
from fabricsim.spec.presets import preset_names


def library_keys(draw):
    keys = draw.some(0.45, algorithm=[*ALGORITHMS, "ring", "in-switch", "hierarchical"])
    if draw.chance(0.15):
        protocols = {f"protocol{index}": _protocol(draw) for index in range(draw.randint(1, 3))}
        return keys | {"library": {"launch": draw.one("0 us", "2 us"), "protocols": protocols}}
    return keys | draw.some(0.8, library=preset_names("library"))


def expert_keys(draw):
    balancing = draw.some(0.35, redundant_experts=[0, 1, "auto", 8], rebalance_steps=[1, 3, 100])
    return draw.some(0.6, skew=[0.3, 1, 2]) | balancing


def _protocol(draw):
    protocol = {"operations": draw.sample(OPERATIONS, draw.randint(5, len(OPERATIONS)))}
    protocol |= draw.some(0.7, signal=["inline", "flag", "fence"], handshake=[False, True])
    protocol |= draw.some(0.3, direction=["pull"], in_flight=["64 KiB"], in_flight_per_peer=["16 KiB"])
    protocol |= draw.some(0.4, setup=["1 us"], peer=["100 ns"], sync=["500 ns"], network_sync=["2 us"])
    protocol |= draw.some(0.3, efficiency=[0.5, 0.94], network_efficiency=[0.8], chunk=["8 KiB", "512 KiB"])
    protocol |= draw.some(0.3, copy_rate=["20 GB/s", "300 GB/s"], reduce_rate=["100 GB/s"], buffer=["64 KiB"])
    limits = {"min_ranks": [4], "max_size": ["64 KiB"], "min_tokens": [8], "max_tokens": [32]}
    limits |= {"reach": ["host", "domain", "across"], "algorithms": [draw.sample(ALGORITHMS, 5)]}
    return protocol | draw.some(0.15, **limits, only_when_asked=[True])
