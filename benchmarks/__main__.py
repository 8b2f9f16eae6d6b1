"""Measures replaysvc beside Reverb, TorchRL and a numpy gather.

See docs/reference/performance.md.
"""

import argparse
import os
import platform
from pathlib import Path


def main() -> None:
    # Imported here because each actor process imports this module again.
    from benchmarks.common import episodes
    from benchmarks.common.bench import Bench
    from benchmarks.common.report import Report
    from benchmarks.peers.systems import reverb_python
    from benchmarks.speed.table import CASES
    from replaysvc_core.kernel import KERNEL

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
    add("--swm-python", type=Path, help="one that has stable-worldmodel, likewise")
    add("--footage", type=Path, help="a video for `cameras`, in place of a rendered scene")
    add("--out", type=Path, default=Path("runs/bench"))
    args = parser.parse_args()

    workloads = episodes.load(args.data) if args.data else episodes.record_defaults()
    pixels = [name for name, found in workloads.items() if episodes.row_bytes(found) >= 1024]
    vectors = [name for name in workloads if name not in pixels]
    if args.pixels and args.pixels not in pixels:
        parser.error(f"--pixels must be one of {pixels}")
    chosen = [args.pixels] if args.pixels else pixels[:1]
    frames = [args.frames] if args.frames else chosen
    kinds = {"all": list(workloads), "pixels": chosen, "frames": frames, "vectors": vectors[:1]}
    python = None if args.no_reverb else reverb_python(args.reverb_env)
    bench = Bench(
        Report(),
        args.rows,
        args.rounds,
        args.seconds,
        python,
        args.lerobot_python,
        args.swm_python,
        args.footage,
    )
    bench.report.section("Machine")
    bench.report.figure("cores", f"{os.cpu_count()}, {platform.machine()}, {platform.system()}")
    bench.report.figure("kernel", KERNEL.name)
    for case in map(CASES.__getitem__, args.only):
        for name in (name for kind in case.workloads for name in kinds[kind]):
            case.run(bench, name, workloads[name])
        if not case.workloads:
            case.run(bench)
    bench.report.save(args.out)
    print(f"\nThe figures and the chart are in {args.out}")


if __name__ == "__main__":
    main()
