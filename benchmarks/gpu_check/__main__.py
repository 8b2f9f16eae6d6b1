"""Test and measure the stream and the agent on this machine's GPU, within 8 minutes.

python -m benchmarks.gpu_check [--device cuda] [--output FILE] [--only PART ...]

It needs pytest and the `train` extra, and no network. Without a usable GPU it fails, and says why.
`--device cpu` rehearses the same steps at a small size, and checks no GPU. Each part has a process
and a time limit of its own, and the report is written whatever happens to them.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
# In seconds. A part also gets what earlier ones have left over.
LIMITS = {"machine": 20, "tests": 140, "stream": 50, "updates": 150, "learning": 100}
_TAIL_CHARACTERS = 4000


def run_part(name: str, device: str, seconds: float) -> dict[str, Any]:
    """What the part measured, also if it got no further than that, and whether it succeeded."""
    started = time.monotonic()
    paths = [str(ROOT), str(ROOT / "clients"), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {k: v for k, v in os.environ.items() if not k.startswith("REPLAYSVC_")}
    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as scratch:
        log, figures = Path(scratch, "log"), Path(scratch, "figures.jsonl")
        figures.touch()
        with log.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.gpu_check.parts", name, device, str(figures)],
                stdout=output,
                stderr=output,
                cwd=ROOT,
                env=variables | {"PYTHONPATH": os.pathsep.join(paths)},
                start_new_session=True,
            )
        try:
            status = process.wait(seconds)
            error = f"it ended with status {status}" if status else None
        except subprocess.TimeoutExpired:
            error = f"it was stopped after {seconds:.0f} s"
        finally:
            # With the servers and actors that it has started.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        result: dict[str, Any] = {"ok": not error, "seconds": round(time.monotonic() - started, 1)}
        for line in figures.read_text().splitlines():
            result |= json.loads(line)
        if error:
            result |= {
                "error": error,
                "output": log.read_text(errors="replace")[-_TAIL_CHARACTERS:],
            }
    return result


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="auto", help="default: this machine's GPU")
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "gpu-check.json")
    parser.add_argument("--only", nargs="+", choices=LIMITS, default=list(LIMITS))
    args = parser.parse_args()
    args.output.parent.mkdir(parents=True, exist_ok=True)
    parts = {name: {"ok": False, "error": "not reached"} for name in LIMITS if name in args.only}

    rehearsal = args.device.partition(":")[0] == "cpu"

    def write() -> bool:
        succeeded = all(part["ok"] for part in parts.values())
        verdict = "rehearsal_ok" if rehearsal else "ok"
        args.output.write_text(json.dumps({verdict: succeeded, **parts}, indent=2) + "\n")
        return succeeded

    deadline = time.monotonic()
    for name in parts:
        write()
        deadline += LIMITS[name]
        parts[name] = run_part(name, args.device, deadline - time.monotonic())
        print(f"{name}: {json.dumps(parts[name], indent=2)}", flush=True)
        if name == "machine" and not parts[name]["ok"]:
            break
    succeeded = write()
    outcome = "The rehearsal on the CPU ran through, and checked no GPU" if rehearsal else "Passed"
    print(f"{outcome if succeeded else 'FAILED'}. The report is {args.output}")
    return 0 if succeeded else 1


if __name__ == "__main__":
    sys.exit(main())
