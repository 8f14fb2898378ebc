"""Topology files of SimAI, ASTRA-sim and htsim, in the form of our own."""

from pathlib import Path

from fabricsim.files.text import read_text
from fabricsim.spec.peers import astra, htsim, simai
from fabricsim.spec.peers.wiring import MAX_FILE_BYTES, Converted
from fabricsim.spec.recognise import peer_topology

_READERS = {"simai": simai.convert, "astra": astra.convert, "htsim": htsim.convert}


def read_peer(path: Path) -> Converted | None:
    """None for a file of any other format."""
    if (name := peer_topology(path)) is None:
        return None
    return _READERS[name](path, read_text(path, MAX_FILE_BYTES))
