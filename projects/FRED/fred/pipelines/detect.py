"""The `fred detect` pipeline: runs a model over inputs, locally or on a cluster."""

import hashlib
import importlib.util
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fred.imagery.line_layers import LineLayer
from fred.imagery.vector_layers import PolygonLayer
from fred.imagery.video import check_frame_stride
from fred.inference.detector import Detector
from fred.inference.model_paths import compute_file_digest, resolve_model_path
from fred.outputs.settings import Settings, compute_zones_key
from fred.outputs.store import Store
from fred.utils.errors import InputError
from fred.utils.resources import get_thread_count

from .batch import FORMATS, BatchJob, ProcessGroup, summarize_model
from .failed_list import FAILED_LIST, update_failed_list
from .input_expansion import InputExpander
from .input_lists import Failure, format_reference
from .inputs import Input, find_inputs
from .summary import Summary
from .video import VideoOptions

if TYPE_CHECKING:
    from distributed import Client

    from .cluster import Cluster

# The options of `Detector.__call__` that the command always passes. Cache keys include them.
_DEFAULT_OPTIONS = dict(agnostic_nms=False, every_class=False) | dict.fromkeys(
    ("scales", "gsd", "bands", "tile_size", "overlap", "classes")
    + ("score", "min_length", "max_length")
)


def _read_rank() -> tuple[int, int]:
    """Return RANK and WORLD_SIZE from the environment."""
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE") or "1"
    if world_size == "1":
        return 0, 1
    if not (rank.isdecimal() and world_size.isdecimal() and int(rank) < int(world_size)):
        raise InputError(f"expected 0 <= RANK < WORLD_SIZE, got {rank!r} and {world_size!r}")
    return int(rank), int(world_size)


@contextmanager
def _join_process_group(device: str) -> Iterator[ProcessGroup]:
    """Join the processes that `torchrun` started. Any other rank runs its shard alone."""
    rank, world_size = _read_rank()
    is_torchrun = world_size > 1 and {"LOCAL_WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()
    if not (is_torchrun and importlib.util.find_spec("detectron2")):
        yield ProcessGroup(rank, world_size)
        return
    from detectron2.utils import comm

    from fred.engine.distributed import join_torchrun_group

    with join_torchrun_group(gpus=device != "cpu"):
        yield ProcessGroup(comm.get_rank(), comm.get_world_size(), comm.all_gather)


def _wrap_single_value(value: Any) -> Iterable[Any]:
    return value if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _record_failures(
    store: Store,
    failures: Sequence[Failure],
    inputs: Sequence[Input],
    expander: InputExpander,
    group: ProcessGroup,
) -> Path | None:
    """Update the directory's list of failed inputs with the outcome of this command or rank."""
    shard = inputs if group.all_gather else inputs[group.rank :: group.world_size]
    attempted = {item.key for item in shard} | {item.reference for item in shard if item.reference}
    previous_list = store.find_unchanged(FAILED_LIST)
    has_read_list = previous_list and format_reference(previous_list) in expander.references

    def is_retried(failure: Failure) -> bool:
        is_listed_again = failure.key is None and bool(has_read_list) and group.rank == 0
        return is_listed_again or not attempted.isdisjoint((failure.key, failure.reference))

    state = expander.references, expander.datetime, compute_zones_key(expander.aoi), group.rank
    command_key = hashlib.sha256(repr(state).encode(errors="replace")).hexdigest()[:16]
    return update_failed_list(store, command_key, failures, is_retried)


def detect_files(
    sources: Any,
    weights: str | Path | None = None,
    output_directory: str | Path = "detections",
    formats: str | Sequence[str] = (),
    *,
    client: "Client | None" = None,
    assets: str | Sequence[str] = (),
    datetime: str | None = None,
    merge: bool = False,
    resume: bool = False,
    aoi: str | Path | None = None,
    zones: str | Path | None = None,
    lines: str | Path | None = None,
    track: bool = True,
    frame_stride: int = 1,
    device: str = "auto",
    precision: str = "auto",
    runtime: str = "auto",
    **options: Any,
) -> Summary | None:
    """Write the detections of images and videos. Under `torchrun`, only rank 0 returns a summary.

    The other arguments are the options of `fred detect`.

    Args:
        sources: an input of `fred detect` or a `pystac.Item`, or an iterable of them.
        client: run the scenes on the workers of this Dask client.
        options: for `Detector.__call__`.
    """
    weights, output_directory = resolve_model_path(weights), Path(output_directory)
    formats, options = list(_wrap_single_value(formats)), _DEFAULT_OPTIONS | options
    if unknown := [name for name in formats if name not in FORMATS]:
        raise InputError(f"formats must be among {', '.join(FORMATS)}, got {unknown[0]!r}")
    options["aoi"], zone_layer = (PolygonLayer.read(p) if p else None for p in (aoi, zones))
    check_frame_stride(frame_stride)
    video_options = VideoOptions(track, frame_stride, LineLayer.read(lines) if lines else None)
    expander = InputExpander(list(_wrap_single_value(assets)), datetime, options["aoi"])
    arguments = _wrap_single_value(sources)
    inputs, listing_failures = find_inputs(arguments, output_directory, merge, expander)
    with _join_process_group(device) as group, ExitStack() as stack:
        runner: Detector | Cluster
        if client is None:
            local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            thread_count = get_thread_count(local_size) if local_size > 1 else None
            runner = Detector.load(weights, device, precision, runtime, thread_count)
            model = summarize_model(runner, None, options)
        else:
            from . import cluster

            runner = cluster.Cluster(client, weights, options, device, precision, runtime)
            model = stack.enter_context(runner).call(summarize_model, None)
        store = stack.enter_context(Store(output_directory))
        settings = Settings(compute_file_digest(weights), model.precision, options)
        job = BatchJob(runner, model, settings, store, formats, resume, zone_layer, video_options)
        summary = job.run(inputs, group)
        if not group.is_main:
            return None
        summary.failures[:0] = listing_failures if group.rank == 0 else []
        summary.failed_list = _record_failures(store, summary.failures, inputs, expander, group)
    return summary
