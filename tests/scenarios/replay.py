"""Replays of drawn traces. Every rank runs its part of one order of steps, so no trace can deadlock."""

import json
from typing import get_args

from fabricsim.traces.format import CollectiveName
from scenarios.draw import scaled
from scenarios.libraries import expert_keys, library_keys

# The most that all ranks together put into one operation.
_OPERATION_BYTES = 300_000_000


def replay(draw, system, scale):
    """The workload, and the files that it names."""
    workload = {"kind": "replay", "trace": "run.trace.json"} | library_keys(draw) | expert_keys(draw)
    ranks = system["gpus"] if draw.chance(0.75) else draw.randint(2, system["gpus"])
    return workload, {"run.trace.json": _TraceBuilder(draw, ranks, scale).trace()}


class _TraceBuilder:
    def __init__(self, draw, ranks, scale):
        self.draw, self.ranks, self.scale = draw, ranks, scale
        self.streams = draw.one(1, 1, 2, 3)
        self.blocks = [[] for _ in range(ranks)]
        self.ids = [[] for _ in range(ranks)]
        everyone, width = list(range(ranks)), draw.randint(2, max(2, ranks // 2))
        self.groups = {
            "tp": [everyone[first : first + width] for first in range(0, ranks, width)],
            "dp": [everyone[first::width] for first in range(width)],
            "some": [draw.sample(everyone, draw.randint(2, ranks))],
        }

    def trace(self):
        draw = self.draw
        self._start_block(repeat=1)
        for rank in draw.sample(range(self.ranks), draw.one(0, 0, 1, 2)):
            self._add(rank, {"kind": "kernel", "name": "late", "time_ns": round(draw.log_uniform(1e3, 3e5))})
        steps = {self._collective: 6, self._experts: 2, self._uneven: 1.5, self._transfer: 1.5, self._ring: 1}
        for block in range(draw.one(1, 1, 2, 3)):
            self._start_block(repeat=draw.one(1, 1, 2, 4, 12))
            for step in range(draw.randint(1, 4)):
                if draw.chance(0.4):
                    self._kernel(self._placement(f"kernel{block}.{step}"))
                draw.weighted(steps)(self._placement(f"step{block}.{step}"))
        self._start_block(repeat=1)
        self._kernel({})
        programs = {}
        for rank, blocks in enumerate(self.blocks):
            blocks = [block for block in blocks if block["ops"]]
            programs.setdefault(json.dumps(blocks), {"ranks": [], "blocks": blocks})["ranks"].append(rank)
        return {"format": 1, "ranks": self.ranks, "groups": self.groups, "programs": list(programs.values())}

    def _start_block(self, repeat):
        for blocks in self.blocks:
            blocks.append({"repeat": repeat, "ops": []})

    def _placement(self, name):
        keys = {"id": name, "stream": self.draw.randrange(self.streams)} | self.draw.some(0.15, gap_ns=[300, 5000])
        earlier = sorted(set().union(*self.ids))
        if self.streams > 1 and earlier and self.draw.chance(0.4):
            keys["after"] = [self.draw.choice(earlier)]
        return keys

    def _add(self, rank, op):
        if "after" in op:
            op = op | {"after": [name for name in op["after"] if name in self.ids[rank]]}
        if "id" in op:
            self.ids[rank].append(op["id"])
        self.blocks[rank][-1]["ops"].append(op)

    def _bytes(self, copies):
        """A size of which `copies` are sent."""
        most = _OPERATION_BYTES / copies
        low, high = self.draw.one((1, 4096), (1024, most), (most / 20, most), (most / 20, most))
        return scaled(self.draw.log_uniform(low, high), self.scale) if self.draw.chance(0.97) else 0

    def _party(self, keys):
        """A collective's keys, and the groups that run it."""
        name = self.draw.one(None, None, None, "tp", "dp", "some")
        keys = {"kind": "collective", "tag": self.draw.one(0, 0, 1)} | keys
        return (keys | {"group": name}, self.groups[name]) if name else (keys, [range(self.ranks)])

    def _kernel(self, keys):
        time_ns, spread = self.draw.log_uniform(200, 3e4), self.draw.one(0, 0, 0.5)
        for rank in range(self.ranks):
            self._add(rank, {"kind": "kernel", "time_ns": round(time_ns * (1 + spread * self.draw.random()))} | keys)

    def _collective(self, keys):
        name = self.draw.choice([each for each in get_args(CollectiveName) if each not in ("dispatch", "combine")])
        op, groups = self._party(keys | {"op": name})
        if name != "barrier":
            op["bytes"] = self._bytes(copies=2 * self.ranks)
        if name in ("broadcast", "reduce"):
            op["root"] = self.draw.randrange(min(map(len, groups)))
        for group in groups:
            for rank in group:
                self._add(rank, op)

    def _experts(self, keys):
        draw = self.draw
        op, groups = self._party(keys)
        count = len(groups[0]) * draw.one(1, 2, 4, 8) + draw.one(0, 0, 0, 1)
        experts = {"tokens": scaled(draw.log_uniform(1, 256), self.scale), "count": count}
        experts |= {"top_k": min(count, draw.one(1, 2, 4, 8)), "token_bytes": draw.one(512, 2048, 7392)}
        for name in draw.one(["dispatch"], ["combine"], ["dispatch", "combine"], ["dispatch", "combine"]):
            for group in groups:
                for rank in group:
                    self._add(rank, op | {"op": name, "experts": experts})

    def _uneven(self, keys):
        draw = self.draw
        op, groups = self._party(keys | {"op": draw.one("all_to_all", "all_to_all", "dispatch", "combine")})
        shape = draw.one("incast", "sparse", "dense")
        for group in groups:
            hot = draw.randrange(len(group))
            for rank in group:
                sizes = []
                for place in range(len(group)):
                    sends = {"incast": place == hot, "sparse": draw.chance(0.3), "dense": True}[shape]
                    copies = self.ranks * (2 if shape == "incast" else len(group))
                    sizes.append(self._bytes(copies) if sends else 0)
                self._add(rank, op | {"bytes_to": sizes})

    def _transfer(self, keys):
        sender, receiver = self.draw.sample(range(self.ranks), 2)
        keys = keys | {"bytes": self._bytes(copies=4), "tag": self.draw.one(0, 7)}
        self._add(sender, {"kind": "send", "peer": receiver} | keys)
        self._add(receiver, {"kind": "recv", "peer": sender} | keys)

    def _ring(self, keys):
        """Every rank sends to a later one. It receives on another stream, or all would wait in their sends."""
        hop = self.draw.randrange(1, self.ranks)
        keys = keys | {"bytes": self._bytes(copies=self.ranks), "relative": True}
        for rank in range(self.ranks):
            self._add(rank, {"kind": "send", "peer": (rank + hop) % self.ranks - rank} | keys)
            receive = {"kind": "recv", "peer": (rank - hop) % self.ranks - rank}
            self._add(rank, receive | keys | {"stream": keys["stream"] + 1})
