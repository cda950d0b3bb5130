#!/usr/bin/env python
"""Train or evaluate FRED from a lazy config.

python tools/train_net.py --config-file configs/fred_nano.py data.root=DIR
"""

import argparse

# Detectron2 is imported in the functions, so that `fred.cli` can filter its import warning and
# report a missing package.
from fred.cli.messages import exit_on_user_error
from fred.cli.train import configure_rank


def run_rank(args: argparse.Namespace) -> None:
    from fred.config import load_config
    from fred.engine.run import evaluate, train

    with configure_rank(metrics=True):
        cfg = load_config(args.config_file, args.opts)
        if args.eval_only:
            evaluate(cfg)
        else:
            train(cfg, resume=args.resume)


def main() -> None:
    from detectron2.engine import default_argument_parser

    from fred.config import load_config
    from fred.engine.distributed import join_torchrun_group, launch_ranks

    args = default_argument_parser(epilog=__doc__).parse_args()
    # Flags that follow a key=value would otherwise be parsed as overrides.
    for flag in ("--resume", "--eval-only"):
        if flag in args.opts:
            args.opts.remove(flag)
            setattr(args, flag[2:].replace("-", "_"), True)
    options = {key: getattr(args, key) for key in ("num_machines", "machine_rank", "dist_url")}
    device = load_config(args.config_file, args.opts).train.device
    with join_torchrun_group(gpus=device != "cpu"):
        launch_ranks(run_rank, (args,), args.num_gpus, device, **options)


if __name__ == "__main__":
    with exit_on_user_error():
        main()
