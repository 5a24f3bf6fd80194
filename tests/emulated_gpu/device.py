"""Builds the emulated GPU, and makes it this process's accelerator."""

import contextlib
import ctypes
import fcntl
import hashlib
import os
import shutil
import subprocess
import types
from pathlib import Path

import torch

from tests.emulated_gpu import log

NAME = "emulated"
SOURCE = Path(__file__).with_name("device.cpp")
COMPILER = os.environ.get("CXX", "g++")

_report = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_char_p)(log.from_device)
_library = None


def can_build():
    return shutil.which(COMPILER) is not None


def build():
    """The shared library's path. It is compiled once for each source and version of torch."""
    key = hashlib.sha256(SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "megatrain-tests"
    folder.mkdir(parents=True, exist_ok=True)
    library, root = folder / f"emulated-gpu-{key}.so", Path(torch.__file__).parent
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            unfinished = library.with_suffix(".part")
            command = [COMPILER, "-std=c++20", "-shared", "-fPIC", SOURCE, "-o", unfinished]
            command += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
            command += ["-isystem", root / "include", "-L", root / "lib", "-lc10", "-ltorch_cpu"]
            subprocess.run(command, check=True)
            unfinished.rename(library)
    return library


def install(path, uuid):
    """This cannot be undone, so call it in a rank and never in the test process."""
    global _library
    torch.utils.rename_privateuse1_backend(NAME)
    _library = ctypes.CDLL(str(path))
    ticket, address, size = ctypes.c_int64, ctypes.c_void_p, ctypes.c_size_t
    _library.hold.argtypes = ticket, address, size, ctypes.c_bool, ctypes.c_char_p
    _library.release.argtypes = (ticket,)
    _library.install(_report)
    module = _device_module(uuid)
    torch._register_device_module(NAME, module)
    module.default_generators = (torch.Generator(NAME),)
    # A fork has no autograd thread for a device that its parent did not know.
    torch.autograd.set_multithreading_enabled(False)


def hold(ticket, tensor, is_written, holder):
    """Until `release(ticket)`, an operation that changes `tensor` fails, naming `holder`.

    If it `is_written`, so does one that reads it.
    """
    _library.hold(ticket, tensor.data_ptr(), tensor.nbytes, is_written, holder.encode())


def release(ticket):
    _library.release(ticket)


def host_view(tensor):
    """A flat CPU tensor with the memory of a contiguous one, behind the device's back."""
    if not tensor.numel():
        return torch.empty(0, dtype=tensor.dtype, device="cpu")
    memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    return torch.frombuffer(memory, dtype=tensor.dtype)


def _device_module(uuid):
    """What `torch.cuda` is for CUDA."""
    module = types.ModuleType(NAME)

    def generator():
        return module.default_generators[0]

    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _initialized=True,
        _lazy_init=lambda: None,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        get_device_properties=lambda device: types.SimpleNamespace(uuid=uuid),
        set_device=lambda device: None,
        device=lambda device: contextlib.nullcontext(),
        synchronize=torch.accelerator.synchronize,
        current_stream=torch.accelerator.current_stream,
        manual_seed_all=lambda seed: generator().manual_seed(seed),
        get_rng_state=lambda device=None: generator().get_state(),
        set_rng_state=lambda state, device=None: generator().set_state(state),
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
    )
    return module
