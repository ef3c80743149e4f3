"""Compiles the launches that a GPU would get, without one, and prints their resources as JSON lines.

Run it without TRITON_INTERPRET: `python -m tests.kernels.compile_for_gpus [ARCH:DTYPE:HEAD_SIZE[:unaligned] ...]`.
With no arguments it compiles every combination, which takes minutes.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

import dar
from dar.kernels import fused

HEADS = {64: (8, 8), 120: (21, 7), 128: (28, 4)}
EVERYTHING = [
    f"{arch}:{dtype}:{dim}{form}"
    for arch, dtype, dim, form in itertools.product(
        (80, 89, 90), ("bfloat16", "float16", "float32"), HEADS, ("", ":unaligned")
    )
]


def launches(dtype, dim, unaligned=False, tokens=300):
    query, key = (torch.empty(tokens, n, dim + unaligned, dtype=dtype)[..., unaligned:] for n in HEADS[dim])
    layout = dar.Layout((tokens // 2, tokens), [(1, tokens // 4), (tokens // 4, tokens // 2)])
    return fused.prepare(query, key, layout, dar.Config(), dim**-0.5, True)[1]


def specialisation(launch):
    """What Triton keys its compiled code on: types, constants, and facts about arguments it may specialise."""
    signature, facts = {}, {}
    for index, (parameter, value) in enumerate(zip(launch.kernel.params, launch.arguments, strict=False)):
        signature[parameter.name] = mangle_type(value, specialize=not parameter.do_not_specialize)
        number = value.data_ptr() if isinstance(value, torch.Tensor) else value
        if isinstance(number, int) and number % 16 == 0 and not parameter.do_not_specialize:
            facts[(index,)] = [["tt.divisibility", 16]]
    constants = {name: value for name, value in launch.constants.items() if name.isupper()}
    return signature | dict.fromkeys(constants, "constexpr"), constants, facts


def resources(launch, arch):
    options = fused.OPTIONS | {name: value for name, value in launch.constants.items() if name.islower()}
    source = ASTSource(launch.kernel, *specialisation(launch))
    compiled = triton.compile(source, target=GPUTarget("cuda", arch, 32), options=options)
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    ptx = compiled.asm["ptx"]
    return {
        "kernel": compiled.name,
        "registers": registers,
        "spilled": stack,
        "shared": compiled.metadata.shared,
        "tensor_cores": bool(re.search(r"\b(wg)?mma\.", ptx)),
        "wide_loads": bool(re.search(r"ld\.global\.v4|cp\.async\.cg", ptx)),
        "atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
    }


if __name__ == "__main__":
    for case in sys.argv[1:] or EVERYTHING:
        arch, dtype, dim, *unaligned = case.split(":")
        sizes = [launches(getattr(torch, dtype), int(dim), bool(unaligned), n) for n in (300, 8, 1024, 4099)]
        for same in zip(*sizes, strict=True):
            variants = len({repr(specialisation(launch)) for launch in same})
            print(json.dumps({"case": case, "variants": variants} | resources(same[0], int(arch))), flush=True)
