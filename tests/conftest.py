import gc
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import FIXTURE_MODEL

from fred.data.synthetic import write_scenes
from fred.inference.detector import Detector
from fred.utils.devices import has_nvidia_driver

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # for tests that import ONNX Runtime themselves
gc.set_threshold(100_000)  # With PyTorch's millions of objects, frequent collections are slow.
if not has_nvidia_driver():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    """Seed each test, and give it a separate working directory and tile cache."""
    if torch := sys.modules.get("torch"):  # tests of the light packages do not import it
        torch.manual_seed(0)
    np.random.seed(0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FRED_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def real_data():
    if "FRED_TEST_DATA" not in os.environ:
        pytest.skip("FRED_TEST_DATA is not set")
    return Path(os.environ["FRED_TEST_DATA"])


@pytest.fixture(scope="session")
def detector():
    """A `Detector` of the model that was trained on generated scenes."""
    return Detector.load(FIXTURE_MODEL, device="cpu", precision="fp32")


@pytest.fixture(scope="session")
def trained_model():
    """The PyTorch module of `detector`. It is shared, so do not modify it."""
    from fred.modeling.model_file import load_model

    return load_model(FIXTURE_MODEL)[0]


@pytest.fixture(scope="session")
def bundled_detector():
    return Detector.load(device="cpu", precision="fp32")


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """A small generated dataset with train and val splits. It is shared, so do not modify it."""
    root = tmp_path_factory.mktemp("scenes")
    write_scenes(root / "train", 6, (256, 256), seed=11)
    write_scenes(root / "val", 2, (300, 200), seed=12)
    return root
