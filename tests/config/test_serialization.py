"""Saving a config as YAML, and loading it safely."""

from pathlib import Path

import pytest
from helpers import ROOT

from fred.config import load_config
from fred.config.serialization import save_config, to_container
from fred.utils.errors import InputError


@pytest.mark.parametrize("source", ["nano", ROOT / "configs/paper/dota_v1_0.py"])
def test_saved_config_round_trips(source):
    cfg = load_config(source, ["data.root=a ${oc.env:HOME} 船", "train.output_dir=007"])
    save_config(Path("config.yaml"), cfg)
    loaded = load_config("config.yaml", ["model.backbone.fields=3"])
    assert (loaded.data.root, loaded.train.output_dir) == ("a ${oc.env:HOME} 船", "007")
    assert loaded.model.head.fields == 3
    loaded.command, loaded.model.backbone.fields = cfg.command, cfg.model.backbone.fields
    assert to_container(loaded) == to_container(cfg)


def test_a_saved_config_can_be_edited_by_hand():
    path = Path("config.yaml")
    save_config(path, load_config("nano", ["optimizer.lr=0.125", "train.output_dir=1e3"]))
    path.write_text(path.read_text().replace("0.125", "1e-4"), "utf-8-sig", newline="\r\n")
    cfg = load_config(path)
    assert (cfg.optimizer.lr, cfg.train.output_dir) == (1e-4, "1e3")


@pytest.mark.parametrize(
    "hook",
    [
        "!!python/object/apply:os.mkdir [ran]",
        "{_target_: os.mkdir, path: ran}",
        "{_target_: !!python/name:os.mkdir '', path: ran}",
        "{_target_: untrusted.Hook}",
        "{_target_: '${train.output_dir}', path: ran}",
        "{_target_: fred.utils.files.write_text, path: ran, text: ''}",
    ],
)
def test_a_saved_config_cannot_run_code(hook, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("untrusted.py").write_text("open('ran', 'w')")
    path = Path("config.yaml")
    save_config(path, load_config("nano", ["train.output_dir=os.mkdir"]))
    path.write_text(path.read_text().replace("hooks: []", f"hooks:\n  - {hook}"))
    with pytest.raises(InputError, match="config.yaml: "):
        load_config(path)
    assert not Path("ran").exists()
