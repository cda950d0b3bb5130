"""`--format geoparquet`, read by GeoPandas, DuckDB and `fred evaluate`."""

import json
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
import shapely
from catalog_helpers import detect_with_graph
from helpers import ROOT, compute_corner_error, run_fred
from output_helpers import detect_with_fixture, read_csv, save_geotiff, save_image
from pyarrow import parquet

from fred.outputs.reading import read_detections
from fred.structures.sample import Sample

PATH = Path("out/detections.parquet")


def test_geopandas_and_duckdb_read_the_boxes_of_all_scenes(monkeypatch):
    geopandas, duckdb = pytest.importorskip("geopandas"), pytest.importorskip("duckdb")
    monkeypatch.setattr("fred.outputs.geoparquet._ROW_GROUP_SIZE", 2)
    save_geotiff("a.tif"), save_geotiff("b.tif", seed=6, crs="EPSG:32734")
    detect_with_graph("a.tif", "--format=geoparquet", "--format=geojson")
    detect_with_graph("b.tif")
    frame = geopandas.read_parquet(PATH)
    assert frame.crs == "OGC:CRS84" and frame.exterior.is_ccw.all()
    for name in "ab":
        expected, rows = geopandas.read_file(f"out/{name}.geojson"), frame[frame.scene == name]
        assert shapely.equals_exact(rows.geometry.values, expected.geometry.values, 1e-12).all()
        for column in ("class", "score", "length_m", "bearing"):
            assert rows[column].tolist() == expected[column].tolist()
    bounds = [list(row.values()) for row in parquet.read_table(PATH)["bbox"].to_pylist()]
    assert np.array_equal(bounds, frame.bounds)

    database = duckdb.connect(config={"autoinstall_known_extensions": False})
    query = f"SELECT scene, count(*), any_value(typeof(geometry)) FROM '{PATH}' GROUP BY 1"
    rows = database.sql(query).fetchall()
    assert {name: count for name, count, _ in rows} == frame.scene.value_counts().to_dict()
    assert rows[0][2].startswith("GEOMETRY")


@pytest.mark.parametrize("names", [["a.1.tif"], ["b.png"], ["a.1.tif", "b.png"]])
def test_boxes_are_read_back_with_and_without_a_georeference(names):
    save_geotiff("a.1.tif"), save_image("b.png", seed=6)
    detect_with_graph(*names, "--format=geoparquet", "--format=table")
    samples = [Sample(Path(name).stem, Path(name)) for name in names]
    actual, expected = (read_detections(p, samples) for p in (PATH, PATH.with_suffix(".csv")))
    assert actual.keys() == expected.keys() and len(actual) == len(names)
    for name, detections in expected.items():
        assert compute_corner_error(actual[name].corners, detections.corners) < 0.02
        assert np.allclose(actual[name].headings, detections.headings, atol=0.02, equal_nan=True)
    metadata = json.loads(parquet.read_metadata(PATH).metadata[b"geo"])
    assert ("crs" in metadata["columns"]["geometry"]) == (names == ["b.png"])
    null_count = parquet.read_table(PATH)["geometry"].null_count
    assert null_count == (len(expected["b"]) if len(names) == 2 else 0)


def test_evaluate_scores_geoparquet_as_it_scores_the_table(scenes):
    detect_with_graph(scenes / "val/images", "--format=geoparquet", "--format=table")
    paths = PATH, PATH.with_suffix(".csv")
    actual, expected = (run_fred("evaluate", scenes, "--detections", path) for path in paths)
    assert actual.status == 0 and "AP50" in actual.out and actual.out == expected.out
    PATH.write_bytes(PATH.read_bytes()[:-20])
    assert "cannot be read as GeoParquet" in run_fred("evaluate", scenes, "--detections", PATH).err


def test_file_without_boxes_is_valid():
    detect_with_graph(save_geotiff("a.tif"), "--format=geoparquet", "--score=1")
    assert parquet.read_metadata(PATH).num_rows == 0
    assert not any(map(len, read_detections(PATH, []).values()))


@pytest.mark.torch
def test_directory_of_an_earlier_release_gains_geoparquet_without_detection():
    with zipfile.ZipFile(ROOT / "tests/fixtures/outputs_format_2.zip") as archive:
        archive.extractall()
    for path in Path("in").iterdir():
        os.utime(path, (1_700_000_000, 1_700_000_000))
    assert "1 skipped" in detect_with_fixture("in/east.tif", "--resume", "--format=geoparquet")
    centers = shapely.centroid(shapely.from_wkb(parquet.read_table(PATH)["geometry"].to_pylist()))
    expected = [(row["longitude"], row["latitude"]) for row in read_csv("out/detections.csv")]
    assert np.abs(shapely.get_coordinates(centers) - np.array(expected, float)).max() < 1e-8
    assert set(parquet.read_table(PATH)["scene"].to_pylist()) == {"east", "west"}
