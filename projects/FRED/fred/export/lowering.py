"""Lowering of a static-shape graph for minimal ONNX runtimes, such as OpenCV's DNN module.

Such a runtime has only float tensors of rank 2 or more, and does not broadcast between ranks.
So booleans become 0 and 1, indices are floats until they are used, and all shapes are explicit.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from fred.utils.errors import InputError

_LARGE = 1e30  # This replaces infinity, because infinity times zero is NaN.
_BROADCASTING = "Add", "Sub", "Mul", "Div", "Min", "Max", "Pow"
_UNARY = "Abs", "Atan", "Cos", "Floor", "Neg", "Relu", "Round", "Sigmoid", "Sin", "Sqrt"
_RESHAPING = "Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"
_LOGIC = {"And": "Mul", "Or": "Max"}


class _Lowering:
    """Builds the new graph. A method named after an operator, such as `_Not`, replaces it.

    Those methods take the names of a node's inputs, and return the name of its result.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants = {t.name: numpy_helper.to_array(t) for t in model.graph.initializer}
        graph = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
        values = *graph.input, *graph.value_info, *graph.output
        self.shapes = {v.name: [d.dim_value for d in v.type.tensor_type.shape.dim] for v in values}
        self.shapes |= {name: list(value.shape) for name, value in self.constants.items()}
        self._float_names = {
            v.name for v in values if v.type.tensor_type.elem_type == TensorProto.FLOAT
        }
        self._counter, self._renamed = itertools.count(), dict[str, str]()
        # the shapes of the new graph's values
        self._lowered_shapes = {v.name: self.shapes[v.name] for v in graph.input}
        opsets = {entry.domain: entry.version for entry in model.opset_import}
        for node in graph.node:
            if all(name in self.constants for name in node.input if name):
                feed = {name: self.constants[name] for name in node.input if name}
                results = ReferenceEvaluator(node, opsets).run(None, feed)
                self.constants |= dict(zip(node.output, results, strict=True))  # type: ignore[arg-type]
            else:
                self._lower_node(node)
        for output in graph.output:
            self.nodes.append(helper.make_node("Identity", [self.view(output.name)], [output.name]))

    def add_constant(self, value: Any, dtype: type = np.float32) -> str:
        name = f"constant_{next(self._counter)}"
        self.constants[name] = np.asarray(value, dtype)
        return name

    def emit(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"{op_type}_{next(self._counter)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def view(self, name: str, shape: Sequence[int] | None = None, rank: int = 2) -> str:
        """Return a value of the source graph as floats, with leading axes of 1 up to `rank`."""
        shape = self.shapes[name] if shape is None else shape
        shape = [1] * (rank - len(shape)) + list(shape)
        if name in self.constants:
            return self.add_constant(self.constants[name].reshape(shape).clip(-_LARGE, _LARGE))
        lowered_name = self._renamed.get(name, name)
        if self._lowered_shapes.get(lowered_name) == shape:
            return lowered_name
        return self.emit("Reshape", lowered_name, self.add_constant(shape, np.int64))

    def _lower_node(self, node: onnx.NodeProto) -> None:
        op_type, inputs = node.op_type, list(node.input)
        attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        if len(node.output) != 1:
            raise InputError(f"yolo-onnx does not support the operator {op_type}")
        shape = self.shapes[node.output[0]]
        self._rank = rank = max(len(shape), 2)
        result_shape: list[int] | None = [1] * (rank - len(shape)) + shape
        # The model casts only integral values to integers, so a cast changes no value.
        if op_type in _RESHAPING or (op_type == "Transpose" and len(shape) < 2):
            self._renamed[node.output[0]] = self._renamed.get(inputs[0], inputs[0])
            return
        if op_type == "Div" and node.output[0] not in self._float_names:  # No index is negative.
            result = self.emit("Floor", self.emit(op_type, *self._align_ranks(inputs)))
        elif op_type in (*_BROADCASTING, *_UNARY, *_LOGIC):
            result = self.emit(_LOGIC.get(op_type, op_type), *self._align_ranks(inputs))
        elif op_type.startswith("Reduce") or op_type in ("ArgMin", "ArgMax"):
            result, result_shape = self._lower_reduction(op_type, inputs, attributes), None
        elif op_type in ("Gather", "GatherND"):
            result, result_shape = self._lower_gather(op_type, *inputs, **attributes), None
        elif op_type == "Expand":
            input_shape = [1] * (rank - len(self.shapes[inputs[0]])) + self.shapes[inputs[0]]
            zeros = self.add_constant(np.zeros(np.array(result_shape) // input_shape))
            result = self.emit("Add", self.view(inputs[0], input_shape), zeros)
        elif op_type in ("Concat", "GatherElements"):
            parts = self._align_ranks(inputs)
            axis = attributes["axis"] % len(shape) + rank - len(shape)
            if op_type == "GatherElements":
                parts[1] = self.emit("Cast", parts[1], to=TensorProto.INT64)
            result = self.emit(op_type, *parts, axis=axis)
        elif method := getattr(self, f"_{op_type}", None):
            result = method(*self._align_ranks(inputs))
        else:  # Other operators, such as convolutions, keep their constant inputs as they are.
            parts = [self.view(n) if n and n not in self.constants else n for n in inputs]
            result = self.emit(op_type, *parts, **attributes)
        self._renamed[node.output[0]], self._lowered_shapes[result] = result, result_shape or []

    def _align_ranks(self, names: Sequence[str]) -> list[str]:
        return [self.view(name, rank=self._rank) if name else "" for name in names]

    def _lower_reduction(self, op_type: str, inputs: list[str], attributes: dict[str, Any]) -> str:
        shape = self.shapes[inputs[0]]
        added = max(2 - len(shape), 0)
        if op_type.startswith("Arg"):
            axis = attributes["axis"] % len(shape) + added
            index = self.emit(op_type, self.view(inputs[0]), axis=axis, keepdims=1)
            return self.emit("Cast", index, to=TensorProto.FLOAT)
        axes = self.add_constant(self.constants[inputs[1]] % len(shape) + added, np.int64)
        return self.emit(op_type, self.view(inputs[0]), axes, keepdims=1)

    def _lower_gather(self, op_type: str, data: str, index: str, axis: int = 0, **_: int) -> str:
        if op_type == "GatherND" and self.shapes[index][-1] != 1:
            raise InputError("yolo-onnx does not support GatherND over several axes")
        shape = self.shapes[data]
        axis %= len(shape)
        outer_size, inner_size = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        table = self.view(data, [outer_size, shape[axis], inner_size])
        if index in self.constants:
            rows = self.add_constant(self.constants[index].reshape(1, -1) % shape[axis], np.int64)
        else:
            rows = self.view(index, [math.prod(self.shapes[index])])
            rows = self.emit("Cast", rows, to=TensorProto.INT64)
        return self.emit("Gather", table, rows, axis=1)

    def _Not(self, condition: str) -> str:
        return self.emit("Sub", self.add_constant(np.ones([1] * self._rank)), condition)

    def _Greater(self, first: str, second: str) -> str:
        return self.emit("Relu", self.emit("Sign", self.emit("Sub", first, second)))

    def _Less(self, first: str, second: str) -> str:
        return self._Greater(second, first)

    def _GreaterOrEqual(self, first: str, second: str) -> str:
        return self._Not(self._Less(first, second))

    def _LessOrEqual(self, first: str, second: str) -> str:
        return self._Not(self._Greater(first, second))

    def _Equal(self, first: str, second: str) -> str:
        return self._Not(self.emit("Abs", self.emit("Sign", self.emit("Sub", first, second))))

    def _Where(self, condition: str, first: str, second: str) -> str:
        terms = self.emit("Mul", condition, first), self.emit("Mul", self._Not(condition), second)
        return self.emit("Add", *terms)

    def _Mod(self, value: str, divisor: str) -> str:
        quotient = self.emit("Floor", self.emit("Div", value, divisor))
        return self.emit("Sub", value, self.emit("Mul", quotient, divisor))

    def _Clip(self, value: str, low: str = "", high: str = "") -> str:
        value = self.emit("Max", value, low) if low else value
        return self.emit("Min", value, high) if high else value


def lower_graph(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return an equivalent graph without booleans. The inputs and outputs must be floats."""
    lowering, old = _Lowering(model), model.graph
    used = dict.fromkeys(name for node in lowering.nodes for name in node.input)
    constants = [
        numpy_helper.from_array(lowering.constants[name], name)
        for name in used
        if name in lowering.constants
    ]
    graph = helper.make_graph(lowering.nodes, old.name, old.input, old.output, constants)
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
