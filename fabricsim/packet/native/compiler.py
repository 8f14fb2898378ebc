"""Compiles `core/` and `fabricsim.loops` with Numba to one object file, which its argument names.

It runs as a process of its own, so that a simulation never pays Numba's import time or memory.
"""

import importlib
import inspect
import pkgutil
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import numba
from llvmlite import binding as llvm
from numba.extending import register_jitable

from fabricsim import loops
from fabricsim.packet import controls, core
from fabricsim.packet.core import hooks, loop, records, state
from fabricsim.packet.native import numba_records
from fabricsim.packet.native.extension import entry_of
from fabricsim.packet.native.loader import symbol_of
from fabricsim.packet.native.loops import LOOPS
from fabricsim.packet.native.machine import C_FUNCTIONS, PYTHON_FUNCTIONS, Machine, code_generator, this_machine

# Division by zero is never checked, so no function can raise.
_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def _register(package: ModuleType, **options: bool) -> None:
    for found in pkgutil.iter_modules(package.__path__, package.__name__ + "."):
        module = importlib.import_module(found.name)
        for _, function in inspect.getmembers(module, inspect.isfunction):
            if function.__module__ == module.__name__ and module is not records:
                register_jitable(**_OPTIONS, **options)(function)


def _hook_entries() -> dict[str, Any]:
    entries = {}
    for control in map(controls.built_in, controls.BUILT_IN):
        signature = numba.void(*map(numba_records.RecordPointer, (control.flow, control.path, hooks.Feedback)))
        for name, hook in control.hooks.items():
            entries[controls.entry_name(control.name, name)] = numba.cfunc(signature, error_model="numpy")(hook)
    return entries


def core_module() -> Any:
    """All entries in one LLVM module, not yet fitted to any machine."""
    numba_records.register()
    _register(core)
    # Loops allocate nothing, so their arrays need no reference counts.
    _register(loops, _nrt=False)
    advance = numba.cfunc(numba.void(numba_records.RecordPointer(state.Core)), error_model="numpy")(loop.advance)
    entries = {"advance": advance} | {each.__name__: entry_of(each) for each in LOOPS} | _hook_entries()
    module = llvm.parse_assembly("")
    for name, entry in entries.items():
        own = llvm.parse_assembly(entry.inspect_llvm())
        # With one visible function LLVM inlines across files and drops Numba's unused error paths.
        for value in [*own.functions, *own.global_variables]:
            if value.name == entry.native_name:
                value.name = symbol_of(name)
            elif not value.is_declaration:
                value.linkage = "internal"
        module.link_in(own)
    return module


def object_code(module: Any, machine: Machine) -> bytes:
    """Optimises the module in place."""
    generator = code_generator(machine)
    module.triple, module.data_layout = generator.triple, str(generator.target_data)
    passes = llvm.create_pass_builder(generator, llvm.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(module, passes)
    # Only now is it plain that no entry returns an error, whose report would need Numba's runtime.
    tidying = llvm.create_new_module_pass_manager()
    tidying.add_ipsccp_pass()
    tidying.add_simplify_cfg_pass()
    tidying.add_global_dead_code_eliminate_pass()
    tidying.run(module, passes)
    called = [each.name for each in module.functions if each.is_declaration and not each.name.startswith("llvm.")]
    if needed := [name for name in called if name not in C_FUNCTIONS + PYTHON_FUNCTIONS]:
        raise RuntimeError(f"compiled code may not raise, allocate or go beyond C_FUNCTIONS, but it calls {needed}")
    return bytes(generator.emit_object(module))


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(object_code(core_module(), this_machine()))
