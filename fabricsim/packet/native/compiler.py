"""Compiles `core/` with Numba to one object file, written to standard output.

It runs as a process of its own, so that a simulation never pays Numba's import time or memory.
"""

import importlib
import inspect
import pkgutil
import sys

import numba
from llvmlite import binding as llvm
from numba.extending import register_jitable

from fabricsim.packet import core
from fabricsim.packet.core import loop, records, state
from fabricsim.packet.native import numba_records
from fabricsim.packet.native.loader import ENTRY, target_machine

# Division by zero is never checked, so no function can raise.
_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def _register_mechanisms() -> None:
    for found in pkgutil.iter_modules(core.__path__, core.__name__ + "."):
        module = importlib.import_module(found.name)
        for _, function in inspect.getmembers(module, inspect.isfunction):
            if function.__module__ == module.__name__ and module is not records:
                register_jitable(**_OPTIONS)(function)


def compile_core() -> bytes:
    numba_records.register()
    _register_mechanisms()
    entry = numba.cfunc(numba.void(numba_records.RecordPointer(state.Core)), error_model="numpy")(loop.advance)
    module = llvm.parse_assembly(entry.inspect_llvm())
    # With one visible function LLVM inlines across files and drops Numba's unused error paths.
    for value in [*module.functions, *module.global_variables]:
        if value.name == entry.native_name:
            value.name = ENTRY
        elif not value.is_declaration:
            value.linkage = "internal"
    machine = target_machine()
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


if __name__ == "__main__":
    sys.stdout.buffer.write(compile_core())
