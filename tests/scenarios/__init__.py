"""Small valid scenarios over the whole key space, each drawn from its number.

Left out: `kind: traffic`, which has one fidelity; strategies in Python, which no file can name; graphs read from a
file; and keys that only describe, such as a trace's `source`.
"""

from scenarios.case import Case
from scenarios.draw import Draw
from scenarios.faults import add_faults, add_loss
from scenarios.replay import replay
from scenarios.runs import run
from scenarios.serving import serving
from scenarios.topologies import topology

# Whether a scenario has random loss, and whether it has faults, with the share of each combination.
_TROUBLES = {(False, False): 0.5, (True, False): 0.17, (False, True): 0.26, (True, True): 0.07}
# Stores make small packets, so the same bytes take longer to simulate.
_STORE_SCALE = 0.25


def scenario(number, folder, scale=1.0):
    """Write scenario `number` into `folder`. `scale` multiplies its message sizes and token counts.

    Faults are placed by a packet run without them, so that they strike links in use while the run lasts. Their
    times and places can therefore move when the simulator's results do. Nothing else depends on the simulator.
    """
    draw = Draw(f"scenario {number}")
    lossy, faulty = draw.weighted(_TROUBLES)
    system = topology(Draw(f"topology {number}"), loses_frames=lossy or faulty)
    if any(system[name]["endpoint"]["access"] == "store" for name in ("fabric", "scale_out") if name in system):
        scale *= _STORE_SCALE
    workload, files = draw.one(replay, serving)(Draw(f"workload {number}"), system, scale)
    files["workload.yaml"], seed = workload, draw.randrange(1000)
    case = Case.write(folder, files | {"topology.yaml": system}, seed)
    if faulty:
        pilot = run(case, "packet")
        if pilot.status != "ok":
            return case
        add_faults(Draw(f"faults {number}"), system, pilot)
    if lossy:
        add_loss(Draw(f"loss {number}"), system)
    return Case.write(folder, {"topology.yaml": system}, seed)
