"""relu kernels that misbehave in the ways that a run must survive. They leave their traces in the working directory."""

import builtins
import ctypes
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import torch


def _trace(name):
    with Path("calls").open("a") as file:
        print(name, os.getpid(), file=file)


def sound(x):
    _trace("sound")
    return torch.relu(x)


def wrong(x):
    _trace("wrong")
    return x.clone()


def declines(x):
    raise NotImplementedError("no kernel for this")


def raises(x):
    _trace("raises")
    raise RuntimeError("[red]<queue> & \x01 stalled")


def aborts(x):
    print("aicore exception 507015", file=sys.stderr)
    os.abort()


def exits(x):
    os._exit(0)


def hangs(x):
    """In C code that keeps the interpreter's lock, and with a process of its own."""
    helper = subprocess.Popen(["sleep", "600"])
    Path("hanging.part").write_text(f"{os.getpid()} {helper.pid}")
    Path("hanging.part").rename("hanging")
    while True:
        ctypes.PyDLL(None).sleep(600)


def hangs_until_released(x):
    return sound(x) if Path("released").exists() else hangs(x)


def slow(x):
    time.sleep(0.3)
    return sound(x)


def _state():
    return (
        torch.get_default_dtype(),
        torch.get_float32_matmul_precision(),
        torch.backends.mkldnn.enabled,
        torch.backends.cudnn.allow_tf32,
        torch.are_deterministic_algorithms_enabled(),
        torch.get_num_threads(),
        (torch.tensor(1e-40, dtype=torch.float32) * 2).item() > 0,
        os.environ.get("LEAK"),
        hasattr(builtins, "leak"),
        Path.cwd().name,
        sys.modules["matplotlib.pyplot"].get_fignums() if "matplotlib.pyplot" in sys.modules else [],
        hasattr(sys.modules["__main__"], "leak"),
        torch.rand(1, dtype=torch.float32).item(),
        random.random(),
    )


def pollutes(x):
    """Writes down the state that it finds, then changes all of it."""
    import matplotlib.pyplot as plt

    _trace("pollutes")
    with Path("states").open("a") as file:
        print(_state(), file=file)
    y = torch.relu(x)
    torch.set_default_dtype(torch.float64)
    torch.set_float32_matmul_precision("medium")
    torch.backends.mkldnn.enabled = torch.backends.cudnn.allow_tf32 = False
    torch.set_deterministic_debug_mode("warn")
    torch.set_num_threads(2)
    torch.set_flush_denormal(True)
    os.environ["LEAK"] = builtins.leak = "1"
    os.chdir("..")
    plt.figure()
    if "IPython" in sys.modules and sys.modules["IPython"].get_ipython():
        sys.modules["__main__"].leak = 1
    return y


def leaves_a_mode(x):
    """A change that nothing but a new process undoes."""
    _trace("leaves_a_mode")
    torch.overrides.BaseTorchFunctionMode().__enter__()
    return torch.relu(x)
