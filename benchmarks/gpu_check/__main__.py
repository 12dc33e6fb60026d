"""Run every GPU test and then every GPU benchmark. Running the command again continues where it stopped."""

import argparse
import hashlib
import math
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distributions
from pathlib import Path

from benchmarks import environment
from benchmarks.gpu_check.results import Results
from benchmarks.gpu_check.runner import ROOT, Runner
from benchmarks.gpu_check.steps import BENCHMARKS, PREPARATIONS, STEPS, TESTS

CORES = len(os.sched_getaffinity(0))
PACKAGES = ("torch", "cupy", "nvidia-dali", "cucim", "cuml", "openslide", "fastslide", "timm", "numba")


def parse_arguments():
    names = [step.name for step in STEPS]
    parser = argparse.ArgumentParser("gpu-check", description=__doc__, epilog=f"The steps are {', '.join(names)}.")
    add = parser.add_argument
    add("steps", nargs="*", help="Run only these steps, from their start and with no limit of their own.")
    add("--slides", type=Path, help="A folder with real Aperio slides. The default is ../shared/data.")
    add("--out", type=Path, help="The JSON file. The default is results.json in the --work folder.")
    add("--work", type=Path, help="The folder for logs and 32 GB of slides. The default is build/gpu-check.")
    add("--minutes", type=float, default=7.75, help="Stop after this time. The default is 7.75.")
    add("--jobs", type=int, default=max(1, CORES - 1), help="The number of test steps that run at the same time.")
    add("--rehearse", action="store_true", help="Run the start of each step on the CPU, with small inputs.")
    arguments = parser.parse_args()
    if unknown := set(arguments.steps) - set(names):
        parser.error(f"there is no step {min(unknown)!r}; the steps are {', '.join(names)}")
    if arguments.slides and not arguments.slides.is_dir():
        parser.error(f"--slides must be a folder, and {arguments.slides} is not one")
    if arguments.jobs < 1 or not arguments.minutes > 0:
        parser.error("--jobs and --minutes must be above 0")
    return arguments


def gpu_name():
    import torch

    if not torch.cuda.is_available():
        raise SystemExit(
            "PyTorch finds no GPU; see `tilestream doctor`, or give --rehearse to try the steps on the CPU"
        )
    return torch.cuda.get_device_name()


def package_versions():
    found = {(each.name or "").lower().replace("_", "-"): each.version for each in reversed(list(distributions()))}
    return {name: version for name, version in sorted(found.items()) if name.startswith(PACKAGES)}


def source_hash():
    files = (file for name in ("engine", "kernels") for file in sorted((ROOT / name).rglob("*")))
    sources = b"".join(file.read_bytes() for file in files if file.suffix in (".py", ".cu", ".cuh"))
    return hashlib.sha256(sources).hexdigest()[:12]


def main():
    started, arguments = time.monotonic(), parse_arguments()
    device = "cpu (a rehearsal, whose rates mean nothing)" if arguments.rehearse else gpu_name()
    work = (arguments.work or ROOT / "build" / ("gpu-check" + "-rehearsal" * arguments.rehearse)).resolve()
    out, slides = arguments.out or work / "results.json", (arguments.slides or environment.REAL_SLIDES).resolve()
    for folder in (work, out.parent):
        folder.mkdir(parents=True, exist_ok=True)
    packages = package_versions()
    results = Results(out, {"device": device, "cores": CORES, "packages": packages}, source_hash())
    print(f"{device}, {CORES} cores;", ", ".join(map(" ".join, packages.items())), flush=True)

    wanted = [step for step in STEPS if step.name in arguments.steps or not (arguments.steps or step.prepares)]
    for step in wanted if arguments.steps else ():
        results.forget(step)
        step.seconds = math.inf
    names = {step.name for step in wanted if not results.is_finished(step)}
    # This may be a new machine, which has neither the slides nor the compiled code.
    preparations = [step for step in PREPARATIONS if names & {step.name, *step.prepares}]
    for step in preparations:
        results.forget(step)

    runner = Runner(STEPS, results, work, started + 60 * arguments.minutes, arguments.rehearse)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: runner.interrupted.set())
    variables = {environment.REAL_SLIDES_VARIABLE: str(slides), environment.WORK_VARIABLE: str(work)}
    if arguments.rehearse:
        variables |= {environment.SMALL_VARIABLE: "1", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    together, jobs = [step for step in TESTS if step.name in names] + preparations, arguments.jobs
    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(lambda job: runner.run(together[job::jobs], variables | {"OMP_NUM_THREADS": "1"}), range(jobs)))
    runner.run([step for step in BENCHMARKS if step.name in names], variables)

    shown = [step for step in STEPS if step in wanted or (step.prepares and step.name in results.steps)]
    failed = [step.name for step in wanted if results.has_failed(step)]
    unfinished = [step.name for step in wanted if not results.is_finished(step)]
    print(f"\n{results.summary(shown)}\n\nThis took {time.monotonic() - started:.0f} s. The results are in {out}.")
    if failed:
        print(f"These steps failed; name them to run them again: {' '.join(failed)}")
    if unfinished:
        print(f"These steps are not finished; run the command again to continue: {' '.join(unfinished)}")
    return 1 if failed else 3 if unfinished else 0


if __name__ == "__main__":
    sys.exit(main())
