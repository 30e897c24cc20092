"""Compiles a kernel for a GPU, and a C module, into TRITON_CACHE_DIR; damages each file in turn; prints what follows.

It is a program because Triton cannot compile in a process that interprets.
"""

import json
import os
import shutil
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.build import compile_module_from_src

CACHE = Path(os.environ["TRITON_CACHE_DIR"])
LAUNCHER = """
#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "launcher", "intact", -1};
PyMODINIT_FUNC PyInit_launcher(void) { return PyModule_Create(&module); }
"""
DAMAGES = {
    "cut": lambda content: content[: len(content) // 2],
    "garbled": lambda content: content.replace(b"intact", b"broken") if b"intact" in content else flipped(content),
}


def flipped(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


@triton.jit
def doubled(x):
    lanes = tl.arange(0, 32)
    tl.store(x + lanes, 2 * tl.load(x + lanes))


def compiled():
    """The cubin, its launch settings, and whether they came from the cache."""
    hits = []
    triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
    kernel = triton.compile(ASTSource(doubled, {"x": "*fp32"}), GPUTarget("cuda", 90, 32))
    return (kernel.kernel, kernel.packed_metadata), hits[0]


def overwrite(path, content):
    path.unlink()  # a library that is loaded must keep its own inode
    path.write_bytes(content)


def main():
    first, _ = compiled()
    outcomes = {"kept": compiled() == (first, True)}
    for suffix in ("cubin", "json", "group"):
        for name, damage in DAMAGES.items():
            (path,) = CACHE.rglob(f"doubled*.{suffix}")
            overwrite(path, damage(path.read_bytes()))
            outcomes[f"{name} {suffix}"] = [compiled(), compiled()] == [(first, False), (first, True)]
    next(CACHE.rglob("doubled.cubin")).unlink()
    outcomes["lost cubin"] = [compiled(), compiled()] == [(first, False), (first, True)]

    path = Path(compile_module_from_src(LAUNCHER, "launcher").__file__)
    outcomes["kept launcher"] = compile_module_from_src(LAUNCHER, "launcher").__file__ == str(path)
    for name, damage in DAMAGES.items():
        os.environ["TRITON_CACHE_DIR"] = str(copy := shutil.copytree(CACHE, CACHE.with_name(name)))  # not yet loaded
        overwrite(copy / path.relative_to(CACHE), damage(path.read_bytes()))
        outcomes[f"{name} launcher"] = compile_module_from_src(LAUNCHER, "launcher").__doc__ == "intact"
    outcomes["moved"] = compiled() == (first, True)

    os.environ["TRITON_CACHE_DIR"] = str(CACHE.with_name("full"))
    CACHE.with_name("full").joinpath("filler").write_bytes(bytes(4096))
    outcomes["full"] = compiled() == (first, False)
    os.environ["TRITON_CACHE_DIR"] = os.devnull
    outcomes["no folder"] = compiled() == (first, False)
    outcomes["no folder for the launcher"] = compile_module_from_src(LAUNCHER, "launcher").__doc__ == "intact"
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main()
