"""Launches and joins the ranks of a distributed job."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from detectron2.utils import comm

from fred.modeling.devices import select_device
from fred.utils.errors import InputError
from fred.utils.resources import get_core_count

_MAX_WORKERS = 16
# A rank may wait for hours while another caches tiles or processes a large scene.
_RANK_TIMEOUT = timedelta(days=1)


def get_loader_worker_count(device: torch.device) -> int:
    """Return the number of DataLoader workers for this rank's cores."""
    cores = get_core_count() // comm.get_local_size()
    # On a CPU, the network needs most of the cores. On a GPU, it needs one.
    return min(max(cores - 1, 1), _MAX_WORKERS) if device.type == "cuda" else cores // 6


def _reject_device_index(name: str) -> None:
    if ":" in name:
        raise InputError(f"ranks cannot share device {name}; select GPUs with CUDA_VISIBLE_DEVICES")


def select_rank_device(name: str) -> torch.device:
    """Return this rank's device. A GPU gets an explicit index and becomes the current device."""
    device = select_device(name)
    if comm.get_world_size() > 1:
        _reject_device_index(name)
    if device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        torch.cuda.set_device(index)
        return torch.device("cuda", index)
    return device


def launch_ranks(
    main: Callable[..., None], args: tuple[Any, ...], gpu_count: int, device: str, **options: Any
) -> None:
    """Call Detectron2's `launch` with `options`, and report user errors without a traceback."""
    from detectron2.engine import launch

    if gpu_count < 1:
        raise InputError(f"--num-gpus must be >= 1, got {gpu_count}")
    if gpu_count * options.get("num_machines", 1) > 1:
        _reject_device_index(device)
        if comm.get_world_size() > 1:
            raise InputError("--num-gpus cannot be used under torchrun, which starts the ranks")
        if device == "cpu":
            raise InputError("--num-gpus is for GPUs; start several CPU processes with torchrun")
        if gpu_count > (available := torch.cuda.device_count()):
            raise InputError(
                f"--num-gpus={gpu_count} exceeds the {available} GPU(s); use torchrun for CPU ranks"
            )
    try:
        launch(main, gpu_count, args=args, timeout=_RANK_TIMEOUT, **{"dist_url": "auto", **options})
    except torch.multiprocessing.ProcessExitedException as error:
        raise SystemExit(error.exit_code if error.exit_code > 0 else str(error)) from error


@contextmanager
def join_torchrun_group(gpus: bool = True) -> Iterator[None]:
    """Initialize the process groups under `torchrun`, as Detectron2's `launch` does."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or dist.is_initialized():
        yield
        return
    gpus, local_size = gpus and torch.cuda.is_available(), int(os.environ["LOCAL_WORLD_SIZE"])
    if gpus:
        if local_size > (gpu_count := torch.cuda.device_count()):
            raise InputError(f"torchrun started {local_size} local ranks for {gpu_count} GPU(s)")
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if gpus else "gloo", timeout=_RANK_TIMEOUT)
    comm._LOCAL_PROCESS_GROUP, _ = dist.new_subgroups(local_size)
    try:
        yield
        comm.synchronize()
    finally:
        # A group that still exists at interpreter shutdown can abort the process.
        comm._LOCAL_PROCESS_GROUP = None
        comm._get_global_gloo_group.cache_clear()
        dist.destroy_process_group()
        gc.collect()
