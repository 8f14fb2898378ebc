"""Builds CUDA C++ for Hopper at first use and calls it through ctypes, which spares PyTorch's slow headers."""

import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch
from platformdirs import user_cache_path

HEADER = Path(__file__).with_name("hopper.cuh")
FLAGS = ("-gencode=arch=compute_90a,code=sm_90a", "-std=c++17", "-O3", "-shared", "-Xcompiler=-fPIC", "-Xptxas=-v")


@functools.cache
def nvcc() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    return shutil.which("nvcc") or shutil.which("nvcc", path=toolkit / "bin")


def missing(device: torch.device | str = "cuda") -> str | None:
    """Why Hopper kernels cannot run on this device, or None when they can."""
    if torch.device(device).type != "cuda" or not torch.cuda.is_available():
        return "there is no CUDA GPU"
    if torch.version.hip or torch.cuda.get_device_capability(device) != (9, 0):
        return f"{torch.cuda.get_device_name(device)} is not a Hopper GPU"
    return None if nvcc() else "nvcc is neither on PATH nor in $CUDA_HOME/bin"


def usable_sms(device: torch.device | str = "cuda") -> int:
    """The SMs that a persistent kernel should fill: all but those that PyTorch's carve-out leaves to collectives."""
    sms: int = torch.cuda.get_device_properties(device).multi_processor_count
    return sms - (torch._C._get_sm_carveout_experimental() or 0)


def build(source: Path, **defines: int) -> Path:
    """The shared library of `source`, cached by content. The register and spill report lies beside it, as `.log`."""
    flags = [*FLAGS, *(f"-D{name}={int(value)}" for name, value in sorted(defines.items()))]
    texts = [path.read_text() for path in (source, HEADER, *sorted(source.parent.glob("*.cuh")))]
    digest = hashlib.sha256(repr((texts, flags)).encode()).hexdigest()[:16]
    library = user_cache_path("fabricsim") / "kernels" / f"{source.stem}-{digest}.so"
    if library.exists():
        return library
    compiler = nvcc()
    if compiler is None:
        raise RuntimeError(f"{source.name} needs nvcc: put it on PATH or set CUDA_HOME")
    library.parent.mkdir(parents=True, exist_ok=True)
    # Built aside and renamed, so that another process never loads half a file.
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        built = Path(folder, library.name)
        command = [compiler, *flags, f"-I{HEADER.parent}", str(source), "-o", str(built)]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if done.returncode:
            raise RuntimeError(f"nvcc could not build {source.name}:\n{done.stdout}")
        library.with_suffix(".log").write_text(done.stdout)
        built.replace(library)
    return library


@functools.cache
def load(source: Path, **defines: int) -> ctypes.CDLL:
    return ctypes.CDLL(str(build(source, **defines)))


def launch(library: ctypes.CDLL, name: str, *arguments: torch.Tensor | int | float | tuple[int, ...] | None) -> None:
    """Call `extern "C" const char* name(..., cudaStream_t)`, which returns an error's text or null.

    A tensor goes as its address, None as a null pointer, an int as int64_t, a float as float and a tuple as
    `const int64_t*`. The stream is PyTorch's current one on the first tensor's GPU, so CUDA graphs capture the call.
    """
    values: list[object] = []
    for argument in arguments:
        if isinstance(argument, int):
            values.append(ctypes.c_int64(argument))
        elif isinstance(argument, float):
            values.append(ctypes.c_float(argument))
        elif isinstance(argument, tuple):
            values.append((ctypes.c_int64 * len(argument))(*argument))
        else:
            values.append(ctypes.c_void_p(None if argument is None else argument.data_ptr()))
    function = getattr(library, name)
    function.restype = ctypes.c_char_p
    with torch.cuda.device(next(argument.device for argument in arguments if isinstance(argument, torch.Tensor))):
        error = function(*values, ctypes.c_void_p(torch.cuda.current_stream().cuda_stream))
    if error:
        raise RuntimeError(f"{name}: {error.decode()}")
