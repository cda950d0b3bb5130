"""Migrates scene records of format 2, whose cache keys omit the image reader's version."""

import hashlib

import shapely

from fred.imagery.scene import Scene
from fred.utils.errors import InputError

from .records import SceneRecord
from .settings import Settings


def _is_read_as_in_format_2(scene: Scene) -> bool:
    """Return whether `scene` is unaffected by later changes to nodata, scaling and band names."""
    try:
        scene.check_default_bands()
    except InputError:
        return False
    has_same_bands = scene.scaling.bands is not None or scene.bands in ([1], [1, 2, 3])
    extent = shapely.box(0, 0, *scene.size)
    return scene.is_8_bit and has_same_bands and scene.compute_coverage().covers(extent)


def migrate_record(record: SceneRecord, scene: Scene, settings: Settings) -> bool:
    """Give a format 2 `record` the current cache key and `settings`, if it is valid for them.

    Returns:
        Whether `record` has changed. A record of a remote or merged scene never does.
    """
    if record.settings is not None:
        return False
    statuses = [path.stat() for path in scene.files if path.exists()]
    file_states = [(status.st_size, status.st_mtime_ns) for status in statuses]
    input_key = hashlib.sha256(repr(file_states).encode()).hexdigest()[:24]
    is_unchanged = record.cache_key == settings.compute_cache_key(input_key)
    if not (is_unchanged and _is_read_as_in_format_2(scene)):
        return False
    record.cache_key = settings.compute_cache_key(scene.compute_cache_key())
    record.settings = settings.to_dict()
    return True
