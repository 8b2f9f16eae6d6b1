"""Measures replaysvc beside Reverb, TorchRL and a numpy gather.

See docs/reference/performance.md.
"""

import argparse
import contextlib
import os
import platform
from pathlib import Path

CASES = ("sampling", "million", "writing", "crowded", "many-episodes", "short-episodes")
CASES += ("priorities", "write-back", "shards", "costs", "imports", "viewer", "neighbours")
CASES += ("environments", "large", "transitions", "stacks", "latents", "policy", "cameras")
CASES += ("slow-link",)


def main() -> None:
    # Imported here because each actor process imports this module again.
    from . import (
        camera_cases,
        cases,
        episodes,
        import_cases,
        neighbours,
        peers,
        replay_cases,
        scale_cases,
        trainer_cases,
        viewer_cases,
    )
    from .report import Report

    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, help="a folder of .npz episodes, or of such folders; else it records")
    add("--pixels", metavar="NAME", help="the pixel workload for every case but `sampling`")
    add("--frames", metavar="NAME", help="the pixel workload for `stacks`, if it is another")
    add("--only", nargs="+", choices=CASES, default=CASES)
    add("--rows", type=int, default=100_000)
    add("--rounds", type=int, default=5)
    add("--seconds", type=float, default=1.0, help="of one turn")
    add("--reverb-env", type=Path, default=Path(".venv-reverb"), help="made if it is missing")
    add("--no-reverb", action="store_true")
    add("--lerobot-python", type=Path, help="one that has LeRobot, to compare `cameras` with it")
    add("--out", type=Path, default=Path("runs/bench"))
    args = parser.parse_args()

    workloads = episodes.load(args.data) if args.data else episodes.record_defaults()
    pixels = [name for name, found in workloads.items() if episodes.row_bytes(found) >= 1024]
    vectors = [name for name in workloads if name not in pixels]
    if args.pixels and args.pixels not in pixels:
        parser.error(f"--pixels must be one of {pixels}")
    chosen = args.pixels or next(iter(pixels), None)
    python = None if args.no_reverb else peers.reverb_python(args.reverb_env)
    bench = cases.Bench(Report(), args.rows, args.rounds, args.seconds)
    bench.report.section("Machine")
    bench.report.figure("cores", f"{os.cpu_count()}, {platform.machine()}, {platform.system()}")
    per_workload = {"sampling": cases.sampling, "million": cases.million, "writing": cases.writing}
    for name, found in workloads.items():
        # Writing comes last, since it replaces what Reverb holds.
        wanted = [c for c in per_workload if c in args.only and (c == "sampling" or name == chosen)]
        with contextlib.ExitStack() as stack:
            reverb = None
            if python and wanted:
                reverb = stack.enter_context(peers.Reverb(python, found, args.rows))
            for case in wanted:
                per_workload[case](bench, name, found, reverb)
    pixel, vector = [chosen] if chosen else [], vectors[:1]
    for case, run, names in (
        ("crowded", cases.crowded, vector),
        ("many-episodes", cases.many_episodes, vector),
        ("priorities", replay_cases.priorities, vector),
        ("write-back", replay_cases.write_back, pixel),
        ("shards", replay_cases.shards, pixel + vector),
        ("costs", replay_cases.costs, pixel + vector),
        ("stacks", trainer_cases.stacks, [args.frames] if args.frames else pixel),
        ("latents", trainer_cases.latents, pixel),
        ("policy", trainer_cases.policy, pixel),
        ("imports", import_cases.imports, pixel),
    ):
        for name in names if case in args.only else ():
            run(bench, name, workloads[name])
    if "short-episodes" in args.only:
        cases.short_episodes(bench)
    if "environments" in args.only:
        scale_cases.environments(bench)
    if "large" in args.only:
        scale_cases.large(bench)
    if "transitions" in args.only:
        trainer_cases.transitions(bench)
    if "cameras" in args.only:
        camera_cases.cameras(bench, args.lerobot_python)
    if "viewer" in args.only:
        viewer_cases.viewer(bench)
    if "slow-link" in args.only:
        viewer_cases.slow_link(bench)
    if "neighbours" in args.only:
        neighbours.neighbours(bench)
    bench.report.save(args.out)
    print(f"\nThe figures and the chart are in {args.out}")


if __name__ == "__main__":
    main()
