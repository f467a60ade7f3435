"""Fetch the torch_npu that matches this torch, and build the mock of CANN for it: `python build.py FOLDER`."""

import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

SOURCES = sorted(Path(__file__).parent.glob("*.c"))
LIBRARIES = ("hccl", "acl_op_compiler", "acl_tdt_channel", "ge_runner", "graph", "opapi", "nnopbase")
CANNS_OWN = re.compile(r"acl|rt[A-Z]|Hccl|Msprof|_ZNK?2ge")
# These are looked up by names that torch_npu puts together as it runs.
COMPOSED = ["HcclSetConfig", *(f"aclDestroy{kind}" for kind in ["Tensor", "TensorList", "Scalar", "ScalarList"])]
COMPOSED += [f"aclDestroy{kind}Array" for kind in ("Int", "Float", "Bool")]


def entry_points(package):
    """C for all that the wheel links against or names. One that the mock's own sources define keeps that definition."""
    binaries = [*package.glob("_C.*.so"), package / "lib/libtorch_npu.so", package / "lib/libtensorpipe.so"]
    listed = subprocess.check_output(["nm", "--dynamic", "--undefined-only", "--just-symbols", *binaries], text=True)
    text = b"".join(binary.read_bytes() for binary in binaries)
    named = re.findall(rb"\0(acl(?:rt|mdl|op|[A-Z])[A-Za-z0-9]+)(?=\0)", text)
    plain = {*filter(CANNS_OWN.match, listed.split()), *map(bytes.decode, named), *COMPOSED}
    ops = set(map(bytes.decode, re.findall(rb"(aclnn\w+?)GetWorkspaceSize", text)))
    lines = [f"__attribute__((weak)) int {name}(void) {{ return 0; }}" for name in sorted(plain)]
    return "\n".join(['#include "mock.h"', *lines, *(f"ACLNN({op})" for op in sorted(ops))])


def why_not(site):
    """Installs the wheel, if there is one to be had."""
    if sys.platform != "linux" or not (shutil.which("cc") and shutil.which("nm")):
        return "it needs Linux, a C compiler and binutils"
    wheel = f"torch-npu=={version('torch').partition('+')[0]}"
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site, wheel]
    return None if (site / "torch_npu").exists() or not subprocess.call(install) else f"pip cannot install {wheel}"


def build(folder):
    site, cann = folder / "site", folder / "cann"
    shutil.rmtree(cann, ignore_errors=True)
    for part in ("lib64", "opp", "runtime", "compiler"):
        (cann / part).mkdir(parents=True)
    (cann / "npu_kit_mock").touch()  # so that every result says "emulated"
    (generated := cann / "entry_points.c").write_text(entry_points(site / "torch_npu"))
    library = cann / "lib64/libascendcl.so"
    subprocess.check_call(
        ["cc", "-shared", "-fPIC", "-I", SOURCES[0].parent, *SOURCES, generated, "-lm", "-o", library]
    )
    for name in LIBRARIES:  # links, so that they share one state
        library.with_name(f"lib{name}.so").symlink_to(library.name)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(exist_ok=True)
    (folder / "missing").unlink(missing_ok=True)
    if reason := why_not(folder / "site"):
        (folder / "missing").write_text(reason)
        print(f"The contract test will skip: {reason}", file=sys.stderr)
    else:
        build(folder)
