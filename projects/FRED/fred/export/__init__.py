"""ONNX export: tracing, lowering and quantization."""
