"""ONNX Runtime and OpenVINO sessions with a common interface.

Both libraries send telemetry by default, which the import functions here disable.
"""

import importlib.util
import json
import os
import sys
from typing import Any

import numpy as np

from fred.utils.devices import parse_device
from fred.utils.errors import InputError


def import_onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


def import_openvino() -> Any:
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    return openvino


def has_openvino_bf16() -> bool:
    """Return whether OpenVINO is installed and this CPU supports bf16 natively."""
    if importlib.util.find_spec("openvino") is None:
        return False
    return "BF16" in import_openvino().Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def _make_damaged_error(error: Exception) -> InputError:
    cause = str(error).strip().rpartition("\n")[2]
    return InputError(f"is damaged, or is not an ONNX graph ({cause})")


def _select_precision(metadata: dict[str, str], requested: str, has_bf16: bool = False) -> str:
    """Return the inference precision. With `has_bf16`, an fp32 graph defaults to bf16."""
    stored = json.loads(metadata.get("precision", '"fp32"'))
    supported = ("bf16", "fp32") if stored == "fp32" and has_bf16 else (stored,)
    if requested not in ("auto", *supported):
        raise InputError(f"supports precision {' or '.join(supported)} here, got {requested!r}")
    return supported[0] if requested == "auto" else requested


def _make_cuda_error(device: str, cause: object) -> InputError:
    return InputError(
        f"ONNX Runtime cannot run on {device}: {cause}. Check the GPU index and the CUDA and cuDNN "
        "versions that onnxruntime-gpu requires, or use --device cpu"
    )


class OnnxRuntimeSession:
    runtime = "onnxruntime"

    def __init__(self, graph: bytes, device: str, precision: str, threads: int) -> None:
        if not importlib.util.find_spec("onnxruntime"):
            package = "onnxruntime" if device == "cpu" else "onnxruntime-gpu"
            raise InputError(
                f"runtime 'onnxruntime' on device {device!r} requires the package {package}, which "
                "is not installed and has no wheel for Python 3.15. Install it on Python 3.14, or "
                "use --runtime openvino --device cpu"
            )
        ort = import_onnxruntime()
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        options.enable_mem_pattern = False  # It would cache a memory plan per image size.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        providers: list[Any] = ["CPUExecutionProvider"]
        if device != "cpu":
            if "CUDAExecutionProvider" not in ort.get_available_providers():
                raise _make_cuda_error(device, "the package onnxruntime-gpu is not installed")
            cuda_options = {"device_id": parse_device(device)[1] or 0, "use_tf32": 0}
            providers.insert(0, ("CUDAExecutionProvider", cuda_options))
        try:
            self._session = ort.InferenceSession(graph, options, providers, enable_fallback=False)
        except Exception as error:  # Its exceptions have no narrower common base class.
            if device == "cpu":
                raise _make_damaged_error(error) from error
            OnnxRuntimeSession(graph, "cpu", precision, threads)  # raises if the graph is invalid
            raise _make_cuda_error(device, error) from error
        # Older releases ignore `enable_fallback`, and would retry a failed run on the CPU.
        self._session.disable_fallback()
        # A provider whose libraries fail to load is dropped without an exception.
        if device != "cpu" and "CUDAExecutionProvider" not in self._session.get_providers():
            raise _make_cuda_error(device, "CUDAExecutionProvider failed to load")
        self.metadata = self._session.get_modelmeta().custom_metadata_map
        self.device, self.precision = device, _select_precision(self.metadata, precision)

    def run(self, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        try:
            return self._session.run(None, inputs)
        except Exception as error:
            if self.device == "cpu":
                raise
            raise _make_cuda_error(self.device, error) from error


class OpenVinoSession:
    """Runs the convolutions and the remaining operators as two models.

    The second always runs in fp32, because it computes positions and indices.
    """

    runtime, device = "openvino", "cpu"

    def __init__(self, graph: bytes, device: str, precision: str, threads: int) -> None:
        if device != "cpu":
            raise InputError(f"runtime 'openvino' requires device 'cpu', got {device!r}")
        core = import_openvino().Core()
        try:
            model = core.read_model(graph, b"")
        except RuntimeError as error:
            raise _make_damaged_error(error) from error
        entries = model.get_rt_info(["framework"]).value if model.has_rt_info("framework") else {}
        self.metadata = {key: str(getattr(value, "value", value)) for key, value in entries.items()}
        self.precision = _select_precision(self.metadata, precision, has_openvino_bf16())
        self._core, self._model, self._threads = core, model, threads
        self._stages: list[Any] = []  # compiled on first use, which may be in a worker process

    def _compile_model(self, model: Any, precision: str) -> Any:
        options = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": self._threads}
        return self._core.compile_model(model, "CPU", options | {"ENABLE_CPU_PINNING": False})

    def run(self, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        if not self._stages:
            first, second = _split_after_convolutions(self._model)
            hint = "bf16" if self.precision == "bf16" else "f32"
            self._stages = [self._compile_model(first, hint), self._compile_model(second, "f32")]
        dense, sparse = self._stages
        features = dense([inputs["canvas"]], share_inputs=True, share_outputs=True).to_tuple()
        return list(sparse([*inputs.values(), *features], share_inputs=True).to_tuple())


def _split_after_convolutions(model: Any) -> tuple[Any, Any]:
    """Split `model` into its convolutions and the remaining operators.

    The second model takes the inputs of `model`, followed by the outputs of the first.
    """
    ov = import_openvino()
    nodes, first_stage = model.get_ordered_ops(), set()
    for node in reversed(nodes):  # Collect the convolutions and all that they depend on.
        if "Convolution" in node.get_type_name() or node.name in first_stage:
            first_stage |= {node.name, *(source.get_node().name for source in node.input_values())}
    input_dependent = {node.name for node in model.get_parameters()}
    boundary_inputs: dict[Any, Any] = {}
    for node in nodes:
        sources = [source.get_node().name for source in node.input_values()]
        if input_dependent.intersection(sources):
            input_dependent.add(node.name)
        if node.get_type_name() in ("Add", "Relu") and all(
            name in first_stage or name not in input_dependent for name in sources
        ):
            # OpenVINO fuses a bias and an activation into their convolution.
            first_stage.add(node.name)
        if node.name in first_stage:
            continue
        for port in node.inputs():
            source = port.get_source_output()
            name = source.get_node().name
            if name in first_stage and name in input_dependent and source not in model.inputs:
                if source not in boundary_inputs:
                    shape, dtype = source.partial_shape, source.element_type
                    boundary_inputs[source] = ov.opset13.parameter(shape, dtype)
                port.replace_source_output(boundary_inputs[source].output(0))
    inputs = model.get_parameters()
    first = ov.Model(list(boundary_inputs), inputs[:1])
    return first, ov.Model(model.get_results(), [*inputs, *boundary_inputs.values()])


def open_session(
    graph: bytes, device: str, precision: str, runtime: str, threads: int
) -> OnnxRuntimeSession | OpenVinoSession:
    """Open `graph` in `runtime`.

    "auto" selects OpenVINO if the CPU supports bf16 or ONNX Runtime is not installed. In fp32 their
    speed is equal, and ONNX Runtime starts faster.
    """
    device = device if parse_device(device)[0] == "cuda" else "cpu"
    if runtime == "auto":
        use_openvino = device == "cpu" and (
            not importlib.util.find_spec("onnxruntime")
            or (precision in ("auto", "bf16") and has_openvino_bf16())
        )
        runtime = "openvino" if use_openvino else "onnxruntime"
    session_class = OpenVinoSession if runtime == "openvino" else OnnxRuntimeSession
    return session_class(graph, device, precision, threads)
