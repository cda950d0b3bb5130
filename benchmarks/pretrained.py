"""Score the bundled model and the pretrained YOLO26n-OBB on the same tiles, by FRED's evaluator."""

import argparse
import tempfile
from pathlib import Path

from baseline import load_yolo, score_baseline
from error_analysis import describe_errors

import fred
from fred.evaluation.average_precision import MIN_EVALUATION_SCORE
from fred.labels.dataset import read_dataset
from fred.machine import reuse_freed_memory

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="DOTA tiles, with a val split")
    parser.add_argument("baseline", type=Path, help="yolo26n-obb.pt")
    args = parser.parse_args()

    reuse_freed_memory()
    with tempfile.TemporaryDirectory() as work_directory:
        if (baseline := load_yolo("n", Path(work_directory), args.baseline)) is None:
            raise SystemExit(1)
        baseline_scores = score_baseline(baseline, read_dataset(args.data, split="val"))
    fred_scores = fred.evaluate(args.data, metric="area", score=MIN_EVALUATION_SCORE)
    for name, scores in {"YOLO26n-OBB": baseline_scores, "FRED": fred_scores}.items():
        print(name, scores.table(), f"AP50 lost to: {describe_errors(scores)}\n", sep="\n")
