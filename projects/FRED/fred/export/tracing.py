"""Tracing of a module into an ONNX graph, with fast and widely supported operators."""

import logging
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from onnxscript import FLOAT, INT64, optimizer
from onnxscript import opset18 as op
from torch import Tensor, nn

OPSET = 18


def _translate_remainder(self: INT64, other: INT64) -> INT64:
    """Replace PyTorch's translation, which cannot divide by a dynamic size."""
    return op.Mod(self, other)


def _translate_lerp(self: FLOAT, end: FLOAT, weight: FLOAT) -> FLOAT:
    return op.Add(self, op.Mul(op.Sub(end, self), weight))


def _translate_nan_to_num(self: FLOAT) -> FLOAT:
    """Omit the operator, because only a diverging training run produces non-finite values."""
    return op.Identity(self)


def _translate_atan2(self: FLOAT, other: FLOAT) -> FLOAT:
    """Replace PyTorch's translation, which needs `IsNaN`. Some runtimes lack that operator."""
    numbers: list[Any] = [op.Constant(value_float=value) for value in (0.0, 1e-30, math.pi)]
    zero, epsilon, pi = numbers
    angle = op.Atan(op.Div(self, op.Where(op.Equal(other, zero), epsilon, other)))
    signed_pi = op.Where(op.Less(self, zero), op.Neg(pi), pi)
    return op.Where(op.Less(other, zero), op.Add(angle, signed_pi), angle)


_aten = torch.ops.aten
_TRANSLATIONS: dict[Any, Any] = {
    _aten.remainder.Scalar: _translate_remainder,
    _aten.atan2.default: _translate_atan2,
    _aten.lerp.Tensor: _translate_lerp,
    _aten.nan_to_num.default: _translate_nan_to_num,
}


def _find_stride(canvas_side: Any, side: Any) -> int | None:
    """Return s if the symbolic `side` is (`canvas_side` - 1) / s + 1, and otherwise None."""
    if not isinstance(side, ir.SymbolicDim) or side.value is None:
        return None
    if not (symbols := side.free_symbols()) or symbols != canvas_side.free_symbols():
        return None
    bindings = [dict.fromkeys(symbols, value) for value in (2, 3, 7)]
    stride, *others = {(canvas_side.evaluate(b) - 1) / (side.evaluate(b) - 1) for b in bindings}
    return int(stride) if not others and stride.is_integer() else None


def _derive_map_sizes(program: torch.onnx.ONNXProgram) -> None:
    """Compute the sides of each feature map from those of the canvas, which is the first input.

    To read a map's own shape, ONNX Runtime would copy the map and not fuse the layers around it.
    """
    graph, exported = program.model.graph, program.exported_program
    assert exported is not None
    # The ONNX input has the user's names for its symbols, and the maps have PyTorch's.
    canvas, name = graph.inputs[0], exported.graph_signature.user_inputs[0]
    shape = next(node for node in exported.graph.nodes if node.name == name).meta["val"].shape
    sides = [ir.SymbolicDim(str(side)) for side in shape]
    for node in [node for node in graph if node.op_type == "Shape"]:
        source: Any = node.inputs[0]
        axis = node.attributes.get_int("start", 0)
        is_side = axis >= 2 and node.attributes.get_int("end") == axis + 1
        is_map = source is not canvas and source.shape is not None and len(source.shape) == 4
        if is_side and is_map and (stride := _find_stride(sides[axis], source.shape[axis])):
            tape = ir.tape.Tape()
            side = tape.op("Shape", [canvas], {"start": axis, "end": axis + 1})
            for op_type, value in ("Sub", 1), ("Div", stride), ("Add", 1):
                side = tape.op(op_type, [side, tape.op("Constant", [], {"value_int": value})])
            graph.insert_after(node, tape.nodes)
            node.outputs[0].replace_all_uses_with(side)


class _FunctionModule(nn.Module):
    def __init__(self, model: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.function = model, function

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        return tuple(self.function(self.model, *inputs))


def trace_graph(
    function: Callable[..., Sequence[Tensor]],
    model: nn.Module,
    inputs: dict[str, Tensor],
    outputs: Sequence[str],
    shapes: list[Any] | None = None,
) -> onnx.ModelProto:
    """Return the ONNX graph of `function(model, *inputs)`.

    Args:
        inputs, outputs: the graph's names for them.
        shapes: for each input, the axes whose size varies, as `torch.export` takes them.
    """
    for name in ("torch.onnx", "onnx_ir", "onnxscript"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():  # PyTorch's deprecations
        program = torch.onnx.export(
            _FunctionModule(model, function).eval(),
            (list(inputs.values()),),
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_shapes=(shapes,) if shapes else None,
            opset_version=OPSET,
            custom_translation_table=_TRANSLATIONS,
            optimize=False,  # The optimizer mistakes a small epsilon for zero, and removes it.
            verbose=False,
        )
    assert program is not None
    _derive_map_sizes(program)
    optimizer.fold_constants(program.model, onnx_shape_inference=True)  # small constants only
    for graph_pass in (
        passes.RemoveUnusedNodesPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.DeduplicateHashedInitializersPass(),  # Every layer has a copy of its basis.
        passes.CommonSubexpressionEliminationPass(),
        passes.NameFixPass(),
    ):
        graph_pass(program.model)
    graph = program.model_proto
    for part in (*graph.graph.node, *graph.graph.initializer, *graph.graph.input, graph.graph):
        # These hold stack traces, with the paths of this machine.
        part.ClearField("metadata_props")
    graph.graph.ClearField("value_info")
    return graph
