"""Write the bundled model's ONNX graph. Run this whenever its model file changes."""

from fred.export.graphs import build_dynamic_graph
from fred.inference.model_paths import BUNDLED_MODEL_PATH, compute_file_digest
from fred.modeling.model_file import load_model

if __name__ == "__main__":
    graph = build_dynamic_graph(
        *load_model(BUNDLED_MODEL_PATH), compute_file_digest(BUNDLED_MODEL_PATH)
    )
    BUNDLED_MODEL_PATH.with_suffix(".onnx").write_bytes(graph.SerializeToString())
