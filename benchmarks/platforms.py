"""Compiles the core for each supported platform, and checks each object against what the loader gives it.

python benchmarks/platforms.py

It needs `llvm-nm`, and runs none of the code.
"""

import os
import subprocess
import tempfile
from pathlib import Path

os.environ["NUMBA_OPT"] = "0"

from llvmlite import binding as llvm

from fabricsim.packet.native.compiler import core_module, object_code
from fabricsim.packet.native.machine import C_FUNCTIONS, PYTHON_FUNCTIONS, Machine

# Each machine, its prefix for symbols, and what its system adds to every process.
PLATFORMS = {
    "Linux, x86-64": (Machine("x86_64-unknown-linux-gnu", "x86-64"), "", ()),
    "Linux, Arm": (Machine("aarch64-unknown-linux-gnu", "neoverse-n1"), "", ()),
    "macOS, Arm": (Machine("arm64-apple-darwin23.0.0", "apple-m1"), "_", ("bzero",)),
    "macOS, x86-64": (Machine("x86_64-apple-darwin23.0.0", "skylake"), "_", ("__bzero",)),
    "Windows, x86-64": (Machine("x86_64-pc-windows-msvc-elf", "skylake"), "", ("__chkstk",)),
}


def symbols(code: bytes, *flags: str) -> set[str]:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "core.o").write_bytes(code)
        return set(subprocess.check_output(["llvm-nm", "--just-symbol-name", *flags, path], text=True).split())


def main() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    module, failed = core_module(), False
    entries = [each.name for each in module.functions if each.name.startswith("fabricsim_")]
    for name, (machine, prefix, from_system) in PLATFORMS.items():
        code = object_code(module.clone(), machine)
        needed = symbols(code, "--undefined-only")
        unresolved = needed - {prefix + each for each in (*C_FUNCTIONS, *PYTHON_FUNCTIONS, *from_system)}
        missing = {prefix + each for each in entries} - symbols(code, "--defined-only", "--extern-only")
        print(f"{name}: {len(code) // 1024} KiB, {len(entries) - len(missing)} entries, calls", *sorted(needed))
        if unresolved or missing:
            failed = True
            print(f"  FAILED: unresolved {sorted(unresolved)}, missing {sorted(missing)}")
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
