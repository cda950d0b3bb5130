"""The GPU code, on a machine that may have no GPU."""

import logging
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, run_python

from fred import InputError
from fred.engine import distributed
from fred.modeling import devices

EMULATOR = ROOT / "tests" / "emulated_cuda.py"


@pytest.mark.skipif(sys.platform != "linux", reason="the emulated device needs Linux")
@pytest.mark.parametrize("markers", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_device_tests_pass_on_the_emulated_device(markers):
    options = "-q", "--basetemp=work", "-m", markers
    result = run_python(EMULATOR, "-m", "pytest", *options, ROOT / "tests" / "on_gpu.py")
    assert result.status == 0, result.out + result.err


def write_executable(name, script):
    Path("bin").mkdir(exist_ok=True)
    Path("bin", name).write_text(f"#!/bin/sh\n{script}\n")
    Path("bin", name).chmod(0o755)


@pytest.fixture
def stub_path(monkeypatch):
    """Put `bin`, where `write_executable` writes, first on PATH."""
    monkeypatch.setenv("PATH", f"{Path('bin').resolve()}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_make_env_rejects_an_environment_on_another_python(stub_path):
    Path("conda-meta").mkdir()
    write_executable("micromamba", "touch " + shlex.quote(str(Path("updated").resolve())))
    # This interpreter reports version 3.12 to the script's `python -c CODE`.
    write_executable(
        "python", f'exec "{sys.executable}" -c "import sys; sys.version_info = (3, 12, 0); $2"'
    )
    command = ["sh", ROOT / "tools/make_env.sh", Path.cwd()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and "delete it" in result.stderr, result.stderr
    assert not Path("updated").exists()


def test_select_device_reports_a_gpu_that_pytorch_cannot_use(stub_path, monkeypatch):
    write_executable("nvidia-smi", "")
    warnings = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(logging.getLogger("fred.modeling.devices"), "warning", warnings.append)
    assert [devices.select_device().type for _ in range(2)] == ["cpu", "cpu"]
    assert len(warnings) == 1 and "built without CUDA" in warnings[0]
    with pytest.raises(InputError, match="built without CUDA"):
        devices.select_device("cuda")
    devices._warn_once.cache_clear()


@pytest.mark.parametrize(("cores", "ranks", "workers"), [(16, 4, 3), (64, 1, 16), (2, 2, 1)])
def test_loader_worker_count_follows_the_cores_per_rank(monkeypatch, cores, ranks, workers):
    monkeypatch.setattr(distributed, "get_core_count", lambda: cores)
    monkeypatch.setattr(distributed.comm, "get_local_size", lambda: ranks)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)  # as under torchrun
    assert distributed.get_loader_worker_count(torch.device("cuda")) == workers


def test_process_group_timeout_exceeds_six_hours(monkeypatch):
    launch_options = {}
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(
        "detectron2.engine.launch", lambda *_, **options: launch_options.update(options)
    )
    distributed.launch_ranks(print, (), 2, "auto")
    assert launch_options["timeout"].total_seconds() > 6 * 3600
