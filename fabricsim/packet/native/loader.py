"""Loads the compiled core, compiling it first if this source has not been compiled for this processor."""

import contextlib
import ctypes
import functools
import hashlib
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
from llvmlite import binding as llvm

from fabricsim.files.writing import cache_folder, write_atomically
from fabricsim.packet.core import loop
from fabricsim.packet.core.state import Core
from fabricsim.spec.errors import InputError

_HERE = Path(__file__).resolve().parent


def _processor() -> tuple[str, str]:
    try:
        return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    except RuntimeError:
        return "", ""


def target_machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    cpu, features = _processor()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(cpu=cpu, features=features, opt=3, jit=True)


def _cache_path() -> Path:
    """Named after every file that goes into the core, so that an edit to any of them recompiles it."""
    folders = _HERE.parent / "core", _HERE.parents[1] / "loops", _HERE
    sources = [path for folder in folders for path in sorted(folder.glob("*.py"))]
    digest = hashlib.sha256(repr((llvmlite.__version__, llvm.get_process_triple(), _processor())).encode())
    for source in sources:
        digest.update(source.read_bytes())
    return cache_folder() / "core" / f"{digest.hexdigest()[:24]}.o"


def _compile() -> bytes:
    print("Compiling the packet core for this processor. This happens once and takes under a minute.", file=sys.stderr)
    # The whole program is optimised once at the end, not function by function.
    settings = {"NUMBA_OPT": "0", "PYTHONPATH": os.pathsep.join([str(_HERE.parents[2]), *sys.path])}
    command = [sys.executable, "-P", "-m", "fabricsim.packet.native.compiler"]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, check=False)
    if done.returncode:
        hint = "NUMBA_DISABLE_JIT=1 runs it uncompiled"
        raise RuntimeError(f"the packet core did not compile ({hint}):\n{done.stderr.decode(errors='replace')}")
    return done.stdout


def _object_code() -> bytes:
    """The cached file starts with a checksum: damaged machine code must never run."""
    path = _cache_path()
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return stored[32:]
    code = _compile()
    with contextlib.suppress(InputError):
        write_atomically(path, hashlib.sha256(code).digest() + code)
    return code


@functools.cache
def _engine() -> Any:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(_object_code()))
    engine.finalize_object()
    return engine


def symbol_of(name: str) -> str:
    return f"fabricsim_{name}"


def address_of(name: str) -> int:
    return int(_engine().get_function_address(symbol_of(name)))


def is_interpreted() -> bool:
    return os.environ.get("NUMBA_DISABLE_JIT", "0") not in ("", "0")


def load_advance() -> Callable[[Core], None]:
    """`loop.advance`, compiled unless NUMBA_DISABLE_JIT is set."""
    if is_interpreted():
        return loop.advance
    pointer: Any = ctypes.POINTER
    return ctypes.CFUNCTYPE(None, pointer(Core))(address_of("advance"))
