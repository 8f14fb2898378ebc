"""What LLVM must know of a machine in order to make code for it, and putting that code in this process's memory."""

import ctypes
import sys
from typing import Any, NamedTuple

import llvmlite
from llvmlite import binding as llvm

# Compiled code reads arrays past the head that every object has, which is longer in some builds of Python.
VERSION = llvmlite.__version__, object.__basicsize__
# All that compiled code may call. LLVM makes some of them out of loops and powers, or for an older processor.
C_FUNCTIONS = (
    *("memcpy", "memmove", "memset"),
    *("ceil", "floor", "rint", "trunc", "fmax", "fmin", "fmod", "ldexp", "sqrt"),
    *("exp", "exp2", "expm1", "log", "log1p", "log2", "log10", "pow"),
)
# What the loops' wrappers call. All are in Python's stable ABI.
PYTHON_FUNCTIONS = (
    *("PyErr_Occurred", "PyErr_SetString", "PyMem_Free", "PyMem_Malloc", "PyObject_IsInstance", "PyTuple_GetItem"),
    *("PyFloat_AsDouble", "PyFloat_FromDouble", "PyList_GetItem", "PyList_Size"),
    *("PyLong_AsLongLong", "PyLong_FromLongLong"),
)


class Machine(NamedTuple):
    triple: str
    cpu: str = ""
    features: str = ""


def this_machine() -> Machine:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:
        # A name alone would imply features that a virtual machine may have switched off.
        return Machine(llvm.get_process_triple())
    return Machine(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def code_generator(machine: Machine) -> Any:
    """On Windows llvmlite asks for ELF objects, the only kind that it can load there."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(machine.triple)
    return target.create_target_machine(cpu=machine.cpu, features=machine.features, opt=3, jit=True)


def link(code: bytes) -> Any:
    """The engine that holds an object file's functions. It knows whether their names take Mach-O's underscore."""
    llvm.check_jit_execution()
    # Windows may have several C libraries loaded, and only Python's own rounds as the interpreter does.
    library = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
    for source, names in ((library, C_FUNCTIONS), (ctypes.pythonapi, PYTHON_FUNCTIONS)):
        for name in names:
            llvm.add_symbol(name, ctypes.cast(source[name], ctypes.c_void_p).value)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), code_generator(this_machine()))
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine
