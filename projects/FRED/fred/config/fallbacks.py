"""Settings that FRED chooses at run time, but that Detectron2's own scripts need as constants.

In a config, each of these settings references its constant in `train.fallbacks`.
"""

from omegaconf import DictConfig, OmegaConf

_AUTOMATIC_VALUES = {
    "train.max_iter": None,
    "train.device": "auto",
    "train.amp.enabled": True,
    "dataloader.num_workers": None,
}


def remove_fallbacks(cfg: DictConfig) -> DictConfig:
    """Replace each remaining reference to `train.fallbacks` by the setting's automatic value."""
    if OmegaConf.select(cfg, "train.fallbacks") is None:
        return cfg
    for key, value in _AUTOMATIC_VALUES.items():
        parent_key, _, name = key.rpartition(".")
        parent = OmegaConf.select(cfg, parent_key)
        raw_values = dict(parent.items_ex(resolve=False)) if isinstance(parent, DictConfig) else {}
        if str(raw_values.get(name)).startswith("${train.fallbacks."):
            parent[name] = value
    del cfg.train.fallbacks
    return cfg
