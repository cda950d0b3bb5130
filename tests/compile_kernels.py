"""Compile each kernel that a training step launches for an H100, without running it.

Triton's interpreter accepts code that its compiler rejects, and the compiler needs no GPU.
"""

import torch
import triton
from model_helpers import build_test_model, make_training_input
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from fred.layers import use_kernels

compiled = set()


def compile_kernel(kernel, *values, **_):
    arguments = list(zip(kernel.params, values, strict=True))
    constants = {p.name: value for p, value in arguments if p.is_constexpr or value is None}
    types = {p.name: "constexpr" if p.name in constants else mangle_type(v) for p, v in arguments}
    if (key := repr((kernel.__name__, types, constants))) not in compiled:
        compiled.add(key)
        triton.compile(ASTSource(kernel, types, constants), GPUTarget("cuda", 90, 32))
        print(kernel.__name__)


JITFunction.run = compile_kernel
torch.use_deterministic_algorithms(True)  # Outputs that no kernel writes are then NaN.
model = build_test_model("nano", "model.backbone.bottom_up.stage_fields=[4,4,4,4]")
with use_kernels(), torch.autocast("cpu", torch.bfloat16):
    losses = model([make_training_input((65, 65), [(30, 30, 20, 8, 0)])])
sum(losses.values()).backward()
