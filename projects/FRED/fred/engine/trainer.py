"""Detectron2's `DefaultTrainer`, driven by a lazy config."""

import copy
import logging
import math
import weakref
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from detectron2.config import instantiate
from detectron2.engine import DefaultTrainer, HookBase, TrainerBase, default_writers, hooks
from detectron2.engine.defaults import create_ddp_model
from detectron2.evaluation import DatasetEvaluator
from detectron2.solver import LRMultiplier, WarmupParamScheduler
from detectron2.solver.build import reduce_param_groups
from detectron2.utils import comm
from detectron2.utils.env import seed_all_rng
from detectron2.utils.events import EventWriter
from omegaconf import DictConfig

from fred.config.loading import instantiate_with
from fred.config.validation import validate_config
from fred.data.cache import build_cached_tiles
from fred.inference.model_paths import MODEL_FILE
from fred.modeling import FRED, RotatedCopies
from fred.modeling.devices import get_fastest_dtype
from fred.modeling.model_file import describe_model, save_model
from fred.utils.errors import InputError, TrainingError
from fred.utils.files import remove_partial_files

from .acceleration import choose_acceleration
from .checkpoint import (
    AtomicCheckpointer,
    check_same_run,
    check_serializable,
    load_initial_weights,
    read_checkpoint,
    read_weights,
)
from .data import Splits, get_splits, register_split
from .dataset_metadata import compute_dataset_metadata
from .distributed import get_loader_worker_count, select_rank_device
from .hooks import (
    STOP_SIGNALS,
    BestModel,
    EvalHook,
    FreezeNorms,
    ProgressBar,
    SaveOnSignal,
    override_signal_handlers,
)
from .refit import RefitSecondStage
from .run_directory import BEST_MODEL_FILE, find_last_checkpoint
from .scoring import (
    EvaluationResults,
    has_objects_to_score,
    require_val_split,
    run_evaluators,
    score_model,
)
from .settings import resolve_model_settings
from .teacher import attach_teacher, read_unlabeled_samples
from .train_loop import TrainingStep
from .weight_average import WeightAverage

logger = logging.getLogger(__name__)

_DEFAULT_EPOCHS = 72
# These run after all other hooks, so that they save the other hooks' results for the step.
_LAST_HOOKS = BestModel, hooks.PeriodicCheckpointer, SaveOnSignal, hooks.PeriodicWriter


def _get_bottom_up(model: FRED) -> Any:
    return getattr(model.backbone, "bottom_up", None)


class Trainer(DefaultTrainer):
    """Trains FRED, and ends by writing `model.safetensors`.

    The loop, hooks and writers are Detectron2's. The constructor and the `build_` methods are
    replaced, because `DefaultTrainer`'s read a yacs config.

    Args:
        splits: passed by a caller that has already validated `cfg` and read its data.
        progress_bar: show a progress bar instead of Detectron2's metric lines.

    Attributes:
        model: the model, inside `DistributedDataParallel` while several ranks train it.
        bare_model: the model, never wrapped.
        info: the metadata for the model file.
        results: the last return value of `test`.
    """

    def __init__(
        self, cfg: DictConfig, splits: Splits | None = None, progress_bar: bool = False
    ) -> None:
        TrainerBase.__init__(self)
        if splits is None:
            validate_config(cfg)
        self.cfg, self.output_dir = cfg, Path(cfg.train.output_dir)
        self.device, self._progress_bar = select_rank_device(cfg.train.device), progress_bar
        self.splits = splits or get_splits(cfg)
        self._samples, self.info = resolve_model_settings(cfg, self.splits)
        if cfg.data.unlabeled:
            unlabeled, self.info = read_unlabeled_samples(
                Path(cfg.data.unlabeled), self.splits, self.info
            )
            self._samples = self._samples + unlabeled
        seed_all_rng(None if cfg.train.seed < 0 else cfg.train.seed)
        dtype = get_fastest_dtype(self.device) if cfg.train.amp.enabled else torch.float32
        try:
            self.bare_model: FRED = self.build_model(cfg).to(self.device)
            if cfg.train.teacher:
                self.info = attach_teacher(cfg, self.bare_model, self.info, dtype)
            optimizer = self.build_optimizer(cfg, self.bare_model)
        except ValueError as error:
            raise InputError(str(error)) from error
        describe_model(self.bare_model)  # This rejects a model that could not be saved.
        choose_acceleration(cfg, self.bare_model, 0)  # This rejects settings that it cannot use.
        self.bare_model.info = self.info
        self._trainer = TrainingStep(
            self.bare_model, optimizer, self.device, dtype, cfg.train.clip_norm, self.after_backward
        )
        self.checkpointer = AtomicCheckpointer(
            self.bare_model,
            str(self.output_dir),
            cfg.train.checkpointer.max_to_keep,
            optimizer=optimizer,
            scaler=self._trainer.grad_scaler,
            trainer=weakref.proxy(self),
        )
        self._cache_tiles()
        self.max_iter = cfg.train.max_iter or self._count_steps(cfg.train.epochs or _DEFAULT_EPOCHS)
        self.scheduler = self.build_lr_scheduler(cfg, optimizer)
        self.results: dict[str, Any] = {}
        self._saved_hooks: dict[str, Any] = {}
        self._signal_hook, self._average_hook = SaveOnSignal(), WeightAverage(cfg.train.ema_decay)
        self.register_hooks([self._average_hook, *self.build_hooks(), self._signal_hook])

    def _cache_tiles(self) -> None:
        if comm.get_local_rank():
            comm.synchronize()  # Local rank 0 writes the cache, and the other ranks read it.
        self.tiles = build_cached_tiles(self._samples, self.info)
        if not comm.get_local_rank():
            comm.synchronize()

    def _count_steps(self, epochs: float) -> int:
        tile_count = sum(len(tile.classes) > 0 for tile in self.tiles)
        return max(math.ceil(epochs * tile_count / self.cfg.dataloader.train.total_batch_size), 1)

    @classmethod
    def build_model(cls, cfg: DictConfig) -> FRED:
        return instantiate(cfg.model)

    @classmethod
    def build_optimizer(cls, cfg: DictConfig, model: FRED) -> torch.optim.Optimizer:
        groups = instantiate_with(cfg.optimizer.params, model)
        if isinstance(bottom_up := _get_bottom_up(model), RotatedCopies):
            rate = cfg.optimizer.lr * cfg.train.pretrained_lr_factor
            pretrained = {"params": list(bottom_up.network.parameters()), "lr": rate}
            groups = reduce_param_groups([*groups, pretrained])
        return instantiate_with(cfg.optimizer, params=groups)

    def build_lr_scheduler(self, cfg: DictConfig, optimizer: torch.optim.Optimizer) -> LRMultiplier:
        warmup = min(cfg.train.warmup_iter / self.max_iter, 0.3)
        schedule = instantiate(cfg.lr_multiplier)
        multiplier = WarmupParamScheduler(schedule, cfg.train.warmup_factor, warmup)
        return LRMultiplier(optimizer, multiplier, self.max_iter)

    def build_train_loader(self, cfg: DictConfig) -> Any:
        mapper = instantiate_with(cfg.dataloader.mapper, class_names=self.info.class_names)
        workers = cfg.dataloader.train.num_workers
        workers = get_loader_worker_count(self.device) if workers is None else workers
        return instantiate_with(
            cfg.dataloader.train, tiles=self.tiles, mapper=mapper, num_workers=workers
        )

    @classmethod
    def build_evaluator(cls, cfg: DictConfig, dataset_name: str) -> DatasetEvaluator | None:
        """Return None. A subclass may return an evaluator, whose results are added to FRED's."""
        return None

    def build_hooks(self) -> list[HookBase | None]:
        train, is_main = self.cfg.train, comm.is_main_process()
        is_scored = self.splits.val is not None and has_objects_to_score(self.splits.val)
        eval_period = train.eval_period if is_scored else 0
        save_period = train.checkpointer.period or self.max_iter + 1
        return [
            hooks.IterationTimer(),
            hooks.LRScheduler(),
            FreezeNorms(math.ceil((1 - train.frozen_norms) * self.max_iter)),
            RefitSecondStage(train.refit) if train.refit and self.bare_model.head.roi else None,
            EvalHook(eval_period, self._evaluate_model) if self.splits.val else None,
            *(instantiate(node) for node in train.hooks),
            BestModel(eval_period, self._save_best_model) if is_scored and is_main else None,
            hooks.PeriodicCheckpointer(self.checkpointer, save_period) if is_main else None,
        ]

    def build_writers(self) -> list[EventWriter]:
        printer, *files = default_writers(str(self.output_dir), self.max_iter)
        return [ProgressBar(self.max_iter) if self._progress_bar else printer, *files]

    def register_hooks(self, new_hooks: Sequence[HookBase | None]) -> None:
        """Add hooks, before or after `resume_or_load`. Their state goes into every checkpoint."""
        super().register_hooks(new_hooks)
        self._hooks.sort(key=lambda hook: isinstance(hook, _LAST_HOOKS))
        self._restore_hooks()

    def state_dict(self) -> dict[str, Any]:
        return TrainerBase.state_dict(self) | {"iteration": min(self.iter, self.max_iter - 1)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.iter, self._saved_hooks = state["iteration"], dict(state.get("hooks", {}))
        if "best_ap50" in state:  # from FRED 0.1
            self._saved_hooks["BestModel"] = {"best_metric": state["best_ap50"], "best_iter": None}
        # The schedule is a function of the step alone, so a resumed run may change it.
        self._saved_hooks.pop("LRScheduler", None)
        self.scheduler.last_epoch = min(self.iter + 1, self.max_iter - 1)
        for group, rate in zip(self.optimizer.param_groups, self.scheduler.get_lr(), strict=True):
            group["lr"] = rate
        self._restore_hooks()

    def _restore_hooks(self) -> None:
        for hook in self._hooks:
            if state := self._saved_hooks.pop(type(hook).__qualname__, None):
                hook.load_state_dict(state)

    def resume_or_load(self, resume: bool = True) -> None:
        """Resume from the last checkpoint, or load `train.init_checkpoint` or timm's weights."""
        train, path = self.cfg.train, find_last_checkpoint(self.output_dir) if resume else None
        if comm.is_main_process():
            remove_partial_files(self.output_dir)
        if len(set(comm.all_gather(path is None))) > 1:
            raise InputError(f"{self.output_dir}: to resume, every machine needs the checkpoint")
        is_pretrained = isinstance(_get_bottom_up(self.bare_model), RotatedCopies)
        if path:
            self._resume_from_checkpoint(path)
        elif train.init_checkpoint:
            initial = read_weights(Path(train.init_checkpoint))
            load_initial_weights(self.bare_model, self.info.class_names, initial)
            if initial.info:
                self.info = self.info.merge_training_fingerprints(initial.info)
        elif is_pretrained:
            _get_bottom_up(self.bare_model).load_pretrained()
        if (train.init_checkpoint or is_pretrained) and train.freeze_parts:  # never random weights
            self.bare_model.backbone.bottom_up.freeze(train.freeze_parts)
        self.bare_model.info = self.info

    def _resume_from_checkpoint(self, path: Path) -> None:
        saved, dataset_info = read_checkpoint(path), self.info
        info = check_same_run(path, saved, self.bare_model, dataset_info, self.max_iter)
        self.checkpointer.restore_state(saved)
        self.start_iter = self.iter + 1
        # Keep the checkpoint's preprocessing, even if images have been added.
        self.info = info.merge_training_fingerprints(dataset_info)
        self.bare_model.round_classes = info.round_ids
        if self.info != replace(dataset_info, trained_on=self.info.trained_on):
            self._cache_tiles()
        logger.info(f"Resuming at step {self.start_iter} of {self.max_iter}, from {path}")

    def save_checkpoint(self) -> None:
        step = min(self.iter, self.max_iter - 1)
        name = "model_final" if step + 1 == self.max_iter else f"model_{step:07d}"
        self.checkpointer.save(name, iteration=step)

    def _save_model(self, name: str, tuned: bool) -> None:
        """Write a model file. With `tuned`, store the thresholds of the last evaluation."""
        info = (
            self.results.info
            if tuned and isinstance(self.results, EvaluationResults)
            else self.info
        )
        if comm.is_main_process():
            save_model(self.output_dir / name, self.bare_model, info)

    def _save_best_model(self) -> None:
        with self._average_hook.use_average():
            self._save_model(BEST_MODEL_FILE, tuned=True)
        self.save_checkpoint()  # Otherwise a resumed run could save a worse model as the best.

    def _evaluate_model(self) -> dict[str, Any]:
        cfg = copy.deepcopy(self.cfg)  # `test` has Detectron2's signature, so `cfg` holds the data.
        cfg.data.update(root=None, **self.splits._asdict())
        self.bare_model.info = self.info  # It has no thresholds, so `test` tunes them again.
        with self._average_hook.use_average():
            self.results = self.test(cfg, self.bare_model)
        if isinstance(self.results, EvaluationResults):
            self.bare_model.info = self.results.info
        return self.results

    @classmethod
    def test(cls, cfg: DictConfig, model: Any, evaluators: Any = None) -> dict[str, Any]:
        """Score a model on the config's val split. Every rank must call this.

        Args:
            model: its `info` attribute gives its classes, tiling and pixel scaling. A trainer's
                model has one. Without it, they are taken from the config's train split.
            evaluators: one `DatasetEvaluator` or several, to run instead of FRED's scoring.

        Returns:
            {"obb": {"AP50", "AP75", "AP", "AP50-<class>"...}}, or {} if nothing can be scored.
        """
        model, splits = getattr(model, "module", model), get_splits(cfg)
        split = require_val_split(splits)
        info = getattr(model, "info", None) or compute_dataset_metadata(cfg.data, splits)[1]
        if evaluators is not None:
            return run_evaluators(model, info, split, evaluators)
        results = score_model(cfg, model, info, split)
        if evaluator := cls.build_evaluator(cfg, register_split(split)):
            results.update(run_evaluators(model, results.info, split, evaluator))
        return results

    def train(self) -> dict[str, Any]:
        """Run to the end, and return the last scores."""
        check_serializable(self.state_dict())
        self.bare_model.train().info = self.info
        description = describe_model(self.bare_model)
        self.checkpointer.metadata = {"info": asdict(self.info), "description": description}
        seed = self.cfg.train.seed
        seed_all_rng(None if seed < 0 else seed + comm.get_rank() + 1000 * self.start_iter)
        self.data_loader = self.build_train_loader(self.cfg)
        remaining_steps = self.max_iter - self.start_iter
        self._trainer.set_acceleration(
            choose_acceleration(self.cfg, self.bare_model, remaining_steps)
        )
        devices = [self.device.index] if self.device.type == "cuda" else None
        self.model = create_ddp_model(self.bare_model, device_ids=devices, **self.cfg.train.ddp)
        if comm.is_main_process():  # Not earlier, because a writer creates its file immediately.
            writer = hooks.PeriodicWriter(self.build_writers(), self.cfg.train.log_period)
            self.register_hooks([writer])
        try:
            with override_signal_handlers(STOP_SIGNALS, self._signal_hook.request_stop):
                self._trainer.start_workers()
                TrainerBase.train(self, self.start_iter, self.max_iter)
                if self.results:
                    self._save_model(MODEL_FILE, tuned=True)
        except (OSError, FloatingPointError) as error:
            advice = "" if isinstance(error, OSError) else " Try a lower optimizer.lr."
            path = find_last_checkpoint(self.output_dir)
            saved = f"The last good checkpoint is {path}" if path else "There is no checkpoint yet"
            raise TrainingError(
                f"Training stopped at step {self.iter}: {error}.{advice} {saved}."
            ) from error
        return self.results

    def after_backward(self) -> None:
        for hook in self._hooks:
            if hasattr(hook, "after_backward"):  # Detectron2 0.6's hooks lack it.
                hook.after_backward()

    def after_train(self) -> None:
        self._trainer.stop_workers()
        if self.iter >= self.max_iter:
            self.iter = self.max_iter  # The loop adds one if it had no steps to run.
            self._save_model(MODEL_FILE, tuned=False)  # It then exists even if scoring fails.
        super().after_train()
