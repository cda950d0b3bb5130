"""Copy a model, with score thresholds tuned on the val split of a dataset."""

import argparse
from pathlib import Path

from fred.cli.messages import configure_logging, exit_on_user_error
from fred.evaluation.runner import evaluate_detector
from fred.inference.detector import Detector
from fred.inference.model_paths import resolve_model_path
from fred.labels.dataset import checked, read_dataset
from fred.modeling.model_file import read_model, write_model
from fred.utils.errors import InputError

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", type=resolve_model_path, help="a model file, a run directory or 'bundled'"
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path, help="the new model file")
    args = parser.parse_args()
    configure_logging()
    with exit_on_user_error():
        if args.output.exists():
            raise InputError(f"{args.output}: already exists; expected the path of a new file")
        dataset, detector = checked(read_dataset(args.data, split="val")), Detector.load(args.model)
        result = evaluate_detector(detector, dataset.samples, dataset.class_names, tune=True)
        if not result.info.tuned_on or result.scores is None:
            raise InputError(f"{args.data}: has no val object that the model was not trained on")
        write_model(args.output, read_model(args.model)._replace(info=result.info))
        print(result.scores.table())
