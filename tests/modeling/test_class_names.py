"""Predictions carry their class names, and every Detectron2 interface matches them by name."""

import copy
import pickle
import shutil
import zipfile
from dataclasses import asdict, replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import get_cfg, instantiate
from detectron2.data import DatasetCatalog, MetadataCatalog, build_detection_test_loader
from detectron2.engine import DefaultPredictor
from detectron2.evaluation import DatasetEvaluator, inference_on_dataset
from detectron2.structures import Instances
from detectron2.utils.visualizer import ColorMode, Visualizer
from helpers import FIXTURE_MODEL, make_image
from model_helpers import make_training_input

import fred
from fred.config import load_config
from fred.data.catalog import get_samples
from fred.data.synthetic import write_scenes
from fred.engine.run import evaluate
from fred.engine.trainer import Trainer
from fred.evaluation.evaluator import DOTAEvaluator, SceneTiles
from fred.inference.drawing import OrientedVisualizer
from fred.labels.fingerprints import compute_fingerprints
from fred.modeling.model_file import build_model_node, load_model, read_model, write_model
from fred.structures.sample import normalize_class_name

# The model's classes are plane, ship, vehicle and water-tank.
DATASET_CLASSES = {
    "reordered": ["water-tank", "vehicle", "plane", "ship"],
    "fewer": ["vehicle", "plane"],
    "more": ["bridge", "Vehicle", "harbor", "water_tank", "SHIP", "plane"],
}
THRESHOLDS = {"plane": 0.1, "ship": 0.6, "vehicle": 0.5, "water-tank": 0.4}


@pytest.fixture(autouse=True)
def restore_catalogs():
    existing_names = set(DatasetCatalog)
    yield
    for name in set(DatasetCatalog) - existing_names:
        DatasetCatalog.remove(name)
        MetadataCatalog.remove(name)


def write_model_file(nms_threshold=0.3, **changes):
    saved = read_model(FIXTURE_MODEL)
    saved.description["test_nms_thresh"] = nms_threshold
    info = replace(saved.info, **{"thresholds": THRESHOLDS} | changes)
    write_model(Path("model.safetensors"), saved._replace(info=info))
    return "model.safetensors"


def register_scenes(scenes, class_names):
    """Register a copy of the val scenes as "val", with only the labels of `class_names`."""
    shutil.copytree(scenes / "val", "data/val")
    names_by_key = {normalize_class_name(name): name for name in class_names}
    for path in Path("data/val/labelTxt").iterdir():
        rows = [line.split() for line in path.read_text().splitlines()]
        rows = [[*row[:8], names_by_key[row[8]]] for row in rows if row[8] in names_by_key]
        path.write_text("".join(" ".join(row) + "\n" for row in rows))
    fred.register_dataset("val", "data/val", class_names)


def build_predictor(weights=FIXTURE_MODEL, test_datasets=(), *options):
    cfg = get_cfg()
    fred.add_fred_config(cfg)
    cfg.merge_from_list(["MODEL.DEVICE", "cpu", "MODEL.WEIGHTS", str(weights), *options])
    cfg.DATASETS.TEST, cfg.DATALOADER.NUM_WORKERS = test_datasets, 0
    return DefaultPredictor(cfg)


def predict(model):
    inputs = [{"image": torch.tensor(make_image()).permute(2, 0, 1)}]
    with torch.no_grad():
        return model.eval()(inputs)[0]["instances"]


def build_untrained_model():
    node = build_model_node(read_model(FIXTURE_MODEL).description, load_config("nano").model)
    del node["round_classes"]
    return instantiate(node)


def assert_same_scores(actual, expected):
    assert actual.per_class.keys() == expected.per_class.keys()
    for name, row in expected.per_class.items():
        assert actual.per_class[name].keys() == row.keys()
        for key, value in row.items():
            assert actual.per_class[name][key] == pytest.approx(value), (name, key)
    assert actual.notes == expected.notes


@pytest.fixture(scope="module")
def instances(trained_model):
    return predict(trained_model)


@pytest.mark.parametrize("class_names", DATASET_CLASSES.values(), ids=DATASET_CLASSES)
def test_evaluator_matches_fred_evaluate(scenes, class_names):
    register_scenes(scenes, class_names)
    expected = fred.evaluate("data", write_model_file(), precision="fp32")
    predictor, evaluator = build_predictor("model.safetensors"), DOTAEvaluator("val", "out")
    loader = build_detection_test_loader(predictor.cfg, "val")
    results = inference_on_dataset(predictor.model, loader, evaluator)
    assert results["obb"] == pytest.approx(expected.to_scalars()) and results["obb"]["AP50"] > 80
    assert_same_scores(evaluator.scores, expected)
    planes = evaluator.scores.per_class["plane"]
    assert planes["threshold"] == 0.1 and planes["front"] > 80
    with zipfile.ZipFile("out/Task1.zip") as archive:
        assert len(archive.namelist()) == max(len(class_names), 4)

    evaluator.reset()  # `DefaultPredictor` receives no dataset dict, so it gives the model's IDs.
    for record in DatasetCatalog.get("val"):
        evaluator.process([record], [predictor(cv2.imread(record["file_name"]))])
    evaluator.evaluate()
    assert_same_scores(evaluator.scores, expected)


def test_evaluator_uses_the_scale_nms_threshold_and_training_images_of_the_model():
    write_scenes(Path("data"), 2, (440, 200), seed=13)
    fred.register_dataset("tiled", "data")
    samples = get_samples("tiled")[0]
    path = write_model_file(0.02, scale=1.25, trained_on=compute_fingerprints(samples[:1]))
    model, evaluator = build_predictor(path).model, DOTAEvaluator("tiled")
    tiles = SceneTiles(samples, model.info, model.head.strides[-1])
    assert len(tiles) > len(samples)
    inference_on_dataset(model, build_detection_test_loader(tiles, mapper=None), evaluator)
    assert_same_scores(evaluator.scores, fred.evaluate("data", path, precision="fp32"))
    assert evaluator.scores.to_dict()["objects"] == len(samples[1].classes)


def test_evaluator_renames_classes_and_overrides_thresholds(scenes, trained_model):
    fred.register_dataset("val", scenes / "val")
    options = dict(rename={"ship": "craft", "plane": "craft"}, score=0.55)
    evaluator = DOTAEvaluator("val", **options)
    loader = build_detection_test_loader(build_predictor().cfg, "val")
    inference_on_dataset(trained_model, loader, evaluator)
    expected = fred.evaluate(scenes, FIXTURE_MODEL, precision="fp32", **options)
    assert_same_scores(evaluator.scores, expected)
    assert evaluator.scores.per_class["craft"]["threshold"] == 0.55


def test_evaluator_rejects_ids_that_it_cannot_match(scenes, instances):
    register_scenes(scenes, DATASET_CLASSES["fewer"])
    record, unnamed = DatasetCatalog.get("val")[0], instances[:]
    unnamed.remove("pred_class_names")
    evaluator = DOTAEvaluator("val")
    with pytest.raises(fred.InputError, match="holds the ID 2, but there are 2 class names"):
        evaluator.process([record], [{"instances": unnamed}])
    with pytest.raises(fred.InputError, match="another model"):
        evaluator.process([record], [{"instances": instances}])
    with pytest.raises(fred.InputError, match="image_id '7' is not in dataset 'val'"):
        evaluator.process([record | {"image_id": 7}], [{"instances": instances}])


@pytest.mark.parametrize("class_names", DATASET_CLASSES.values(), ids=DATASET_CLASSES)
def test_pred_classes_index_the_test_dataset(instances, class_names):
    DatasetCatalog.register("custom", list)
    MetadataCatalog.get("custom").thing_classes = class_names
    output = build_predictor(FIXTURE_MODEL, ("custom",))(make_image()[..., ::-1])
    keys = [normalize_class_name(name) for name in class_names]
    expected = [key for key in map(normalize_class_name, instances.pred_class_names) if key in keys]
    assert [keys[index] for index in output["instances"].pred_classes] == expected
    assert len(output["other_instances"]) == len(instances) - len(expected)


def test_test_dataset_without_a_common_class_is_rejected():
    with pytest.raises(fred.InputError, match="'coco_2017_val'.* none of the model's classes"):
        build_predictor(FIXTURE_MODEL, ("coco_2017_val",))(make_image())


class ClassIdCollector(DatasetEvaluator):
    """Reads `pred_classes` only, as Detectron2's evaluators do."""

    def reset(self):
        self.class_ids = []

    def process(self, inputs, outputs):
        for output in outputs:
            instances = output["instances"]
            self.class_ids += instances.pred_classes[instances.scores > 0.3].tolist()

    def evaluate(self):
        return {"counts": np.bincount(self.class_ids).tolist()}


def test_trainer_test_and_eval_only_match_by_name(scenes):
    register_scenes(scenes, DATASET_CLASSES["fewer"])
    path, model = write_model_file(), build_untrained_model()
    expected = fred.evaluate("data", path, precision="fp32")
    options = "data.val=val", "train.amp.enabled=False", "train.output_dir=out", "test.pictures=0"
    cfg = load_config("nano", [*options, f"train.init_checkpoint={path}"])
    DetectionCheckpointer(model).load(path)
    assert_same_scores(Trainer.test(cfg, model).evaluation.scores, expected)
    assert_same_scores(evaluate(cfg).evaluation.scores, expected)
    results = Trainer.test(cfg, model, [DOTAEvaluator("val"), ClassIdCollector()])
    assert results["obb"] == pytest.approx(expected.to_scalars())
    object_counts = [expected.per_class[name]["objects"] for name in DATASET_CLASSES["fewer"]]
    assert results["counts"] == pytest.approx(object_counts, abs=1)


@pytest.mark.parametrize("visualizer_class", [Visualizer, OrientedVisualizer])
@pytest.mark.parametrize("class_names", [None, *DATASET_CLASSES.values()])
def test_visualizers_label_by_name(instances, visualizer_class, class_names):
    metadata = class_names and {"thing_classes": class_names, "thing_colors": [(9, 9, 9)] * 2}
    visualizer = visualizer_class(make_image(), metadata, instance_mode=ColorMode.SEGMENTATION)
    original_metadata, confident = visualizer.metadata, instances[instances.scores > 0.3]
    visualizer.draw_instance_predictions(confident)
    labels = [text.get_text().rpartition(" ")[0] for text in visualizer.output.ax.texts]
    assert sorted(map(normalize_class_name, labels)) == sorted(
        map(normalize_class_name, confident.pred_class_names)
    )
    assert len(set(labels)) == 3 and visualizer.metadata is original_metadata


def test_instances_index_concatenate_move_and_pickle(instances, detector):
    def assert_names_match_ids(subset, expected_length):
        expected = [detector.class_names[index] for index in subset.pred_classes]
        assert subset.pred_class_names.tolist() == expected and len(expected) == expected_length

    mask, count = instances.scores > 0.3, len(instances)
    for index in (mask, mask.numpy(), mask.tolist(), mask.nonzero()[:, 0]):
        assert_names_match_ids(instances[index], mask.sum())
    for index, length in ((0, 1), (-1, 1), (slice(1, 3), 2), ([], 0), (torch.tensor([2]), 1)):
        assert_names_match_ids(instances[index], length)
    assert_names_match_ids(Instances.cat([instances, instances[:0], instances[:2]]), count + 2)
    assert_names_match_ids(pickle.loads(pickle.dumps(instances)), count)
    assert_names_match_ids(copy.deepcopy(instances).to("cpu"), count)
    assert instances.to("meta").pred_class_names.tolist() == list(instances.pred_class_names)
    assert instances.pred_class_names[0] == detector.class_names[instances.pred_classes[0]]


def test_predictions_of_two_models_concatenate_by_name(instances):
    model, info = load_model(FIXTURE_MODEL)
    model.info = replace(info, class_names=["jet", "vehicle", "ship", "water-tank"])
    other = predict(model)
    names = Instances.cat([instances, other]).pred_class_names
    assert names.tolist() == [*instances.pred_class_names, *other.pred_class_names]
    assert names.info.class_names == [*info.class_names, "jet"] and "jet" in names


def test_class_names_are_saved_and_loaded_with_the_weights(trained_model, instances):
    DetectionCheckpointer(trained_model, ".").save("saved")
    tensors = dict(trained_model.state_dict())
    torch.save({"model": tensors, "info": asdict(trained_model.info)}, "trainer.pth")
    for path in ("saved.pth", "trainer.pth", str(FIXTURE_MODEL)):
        model = build_untrained_model()
        DetectionCheckpointer(model).load(path)
        assert model.info == trained_model.info and model.round_classes == [3]
    model = build_untrained_model()
    model.load_state_dict(trained_model.state_dict())
    assert predict(model).pred_class_names.tolist() == instances.pred_class_names.tolist()


def test_checkpointer_patch_is_inert_for_other_models(monkeypatch):
    state = torch.nn.Linear(2, 2).state_dict()
    monkeypatch.setattr("fred.modeling.patches._original_load_file", lambda *_: {"model": state})
    Path("other.safetensors").touch()
    model = torch.nn.Linear(2, 2)
    DetectionCheckpointer(model).load("other.safetensors")
    torch.testing.assert_close(model.state_dict(), state)


def test_visualizer_patch_forwards_all_arguments(monkeypatch, instances):
    calls = []
    monkeypatch.setattr(
        "fred.modeling.patches._original_draw_predictions",
        lambda *args, **kwargs: calls.append((args[1], kwargs)),
    )
    unnamed = Instances((8, 8))
    for predictions in (unnamed, instances):  # Detectron2's main branch has `jittering`.
        Visualizer(make_image()).draw_instance_predictions(predictions, jittering=False)
    assert calls[0][0] is unnamed and calls[0][1] == calls[1][1] == {"jittering": False}


def test_predictor_builds_the_network_of_a_checkpoint(trained_model, instances):
    saved = read_model(FIXTURE_MODEL)
    metadata = {"info": asdict(saved.info), "description": saved.description}
    torch.save({"model": saved.tensors, **metadata}, "model_final.pth")
    actual = build_predictor("model_final.pth")(make_image()[..., ::-1])["instances"]
    assert actual.pred_class_names.tolist() == instances.pred_class_names.tolist()
    torch.testing.assert_close(actual.pred_corners, instances.pred_corners)


def test_loaded_class_names_expire_when_another_loop_trains_the_model():
    model, batch = build_untrained_model(), [make_training_input((65, 65), [30, 30, 20, 10, 0])]
    DetectionCheckpointer(model).load(str(FIXTURE_MODEL))
    with torch.no_grad():
        model.train()(batch)
    assert model.info is not None
    model(batch)
    assert not predict(model).has("pred_class_names")


def test_class_names_are_not_loaded_into_a_head_with_another_class_count():
    options = "MODEL.FRED.OVERRIDES", ["model.head.num_classes=7"]
    assert build_predictor(FIXTURE_MODEL, (), *options).model.info is None
