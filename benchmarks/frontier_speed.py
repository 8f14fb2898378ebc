"""How long a frontier on 144 GPUs takes, and whether the loads that it drops are really behind it.

python benchmarks/frontier_speed.py [TOPOLOGY]
"""

import sys
import tempfile

from measure import Measured, fabricsim


def front_of(found: dict) -> list[dict]:
    (places,) = found["frontier"].values()
    return [found["designs"][place] for place in places]


def main(topology: str = "sue-gb200-144") -> int:
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryDirectory() as out:

        def search(name: str, *flags: str) -> Measured:
            run = fabricsim("frontier", "deepseek-v3-chat", topology, "--json", *flags, FABRICSIM_FAST_CACHE=cache)
            counts = ", ".join(f"{len(run.json[key])} {key}" for key in ("designs", "dropped", "skipped"))
            print(f"{name}: {run.cpu_s:.0f} CPU s, {run.wall_s:.0f} s; {counts}", flush=True)
            return run

        cold = search("cold, on every core").json
        pruned = search("warm, on one core (target 60 s)", "--jobs=1", f"--out={out}").json
        whole = search("what was dropped, on one core", "--jobs=1", f"--out={out}", "--exhaustive").json
    print(*pruned["dropped"], sep="\n")
    is_same, is_whole = cold == pruned, front_of(pruned) == front_of(whole)
    print(f"the same for any --jobs: {is_same}; the exhaustive search's {len(front_of(whole))} points: {is_whole}")
    return not (is_same and is_whole)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
