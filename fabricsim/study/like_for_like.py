"""What a like-for-like comparison of fabrics keeps the same."""

from fabricsim.spec.scenario import Scenario
from fabricsim.topology.wiring import Wiring

ACCELERATOR, GPUS, BANDWIDTH, ERROR_RATE = "accelerator", "number of GPUs", "bandwidth per GPU", "error rate"


def held_equal(scenario: Scenario) -> dict[str, object]:
    link = scenario.topology.fabric.link
    return {
        ACCELERATOR: scenario.topology.accelerator,
        GPUS: scenario.topology.gpus,
        BANDWIDTH: round(Wiring(scenario.system).networks[0].gpu_bandwidth_Bps),
        ERROR_RATE: (link.ber, link.fec) if link.ber else link.frame_loss or 0,
    }
