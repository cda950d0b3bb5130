import re
from pathlib import Path

import pytest
from helpers import FIXTURE_MODEL, ROOT, run_python


@pytest.mark.slow
def test_demo_runs_without_warnings_and_is_equivariant():
    fixture_overrides = (
        f"train.init_checkpoint={FIXTURE_MODEL}",
        "model.backbone.bottom_up.stem_stride=2",
        "model.backbone.bottom_up={stage_fields: [4,8,8,8], stage_blocks: [1,1,1,1]}",
        "model.backbone.output_relu=False",
        "model.head={tower_depth: 1, initial_kernel: 3}",
    )
    result = run_python(
        ROOT / "tools" / "demo.py", *fixture_overrides, "train.max_iter=2", "optimizer.lr=1e-6"
    )
    assert result.status == 0 and "AP50" in result.err, result.err
    counts = [tuple(map(int, pair)) for pair in re.findall(r"(\d+) of (\d+) boxes", result.out)]
    assert len(counts) == 3 and all(
        total >= 20 and matched >= 0.98 * total for matched, total in counts
    )
    assert not re.search("Warning|Traceback", result.err)
    assert list(Path("output/demo/pictures").glob("*.png"))
