"""Train a world model on a dataset."""

import argparse
import dataclasses
from pathlib import Path

from replaysvc.cli.stores import add_store_arguments, open_store
from replaysvc_dreamer.arguments import at_least, require_train_extra
from replaysvc_dreamer.config import PRESETS, TrainConfig, default_preset
from replaysvc_dreamer.interruption import Interruption


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store_arguments(parser)
    add = parser.add_argument
    add("--dataset", default="train", help="the dataset to train on (default: %(default)s)")
    add("--logdir", type=Path, required=True, help="the folder for metrics, picture and weights")
    add("--device", default="auto", help="cpu, cuda, cuda:1, mps (default: the best there is)")
    add("--preset", choices=list(PRESETS), help="the model's size (default: suits the device)")
    add("--threads", type=at_least(1), help="torch's CPU threads (default: one a core)")

    add = parser.add_argument_group("overrides of the preset").add_argument
    add("--steps", type=at_least(0), help="stop after this many updates; 0 for no limit")
    add("--seconds", type=at_least(0.0), help="stop after training for this long")
    add("--batch-size", type=at_least(1), help="sequences in a batch")
    add("--length", type=at_least(1), help="rows in a sequence")
    add("--learning-rate", type=at_least(0.0), help="Adam's rate")
    add("--min-steps", type=at_least(1), help="wait until the dataset holds this many steps")
    add("--log-every", type=at_least(1), help="updates between reports")
    add("--seed", type=at_least(0), help="seeds the weights, the latents and the batches")


def run(args: argparse.Namespace) -> int:
    require_train_extra("torch", "PIL")
    with Interruption() as interruption:
        import torch

        from replaysvc_dreamer.learner import choose_device
        from replaysvc_dreamer.training import train

        if args.threads:
            torch.set_num_threads(args.threads)
        device = choose_device(args.device)
        config = _configure(args, device.type)
        with open_store(args) as client, interruption.allowed():
            data = client.dataset(args.dataset)
            train(data, config, device, args.logdir, watchdog=interruption.check)
    print(f"Done. The results are in {args.logdir}")
    return 0


def _configure(args: argparse.Namespace, device_type: str) -> TrainConfig:
    overrides = {
        field.name: value
        for field in dataclasses.fields(TrainConfig)
        if (value := getattr(args, field.name, None)) is not None
    }
    if args.seconds:
        overrides.setdefault("steps", 0)
    return dataclasses.replace(PRESETS[args.preset or default_preset(device_type)], **overrides)
