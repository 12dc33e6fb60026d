"""CycleGAN's step against a plain one, what it does to nuclei, and a large table of RNA counts."""

import resource
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
import torch
from tests.support.plain_cyclegan import PlainCycleGAN
from tests.support.runs import feature_run
from tests.support.top_tiles import LOOKS, tumour_run

from benchmarks.environment import SMALL
from tilestream.analyses.translate.cyclegan import draw_steps
from tilestream.analyses.translate.settings import TranslateSettings
from tilestream.analyses.translate.training import TrainingInputs, make_stepper, resolve_preset
from tilestream.core.devices import cudnn_benchmark
from tilestream.runs.results.reader import Result
from tilestream.training.ranks import Ranks
from tilestream.training.settings import LoopSettings


def command(benchmark, report, *arguments):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    line = [sys.executable, "-m", "tilestream", *map(str, arguments)]
    benchmark.pedantic(subprocess.run, [line], {"check": True})
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    report("seconds", benchmark.stats["mean"])
    report("CPU seconds", after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime)


def seconds_per_step(step, is_cuda):
    """`step` waits for its loss, as the loop does."""
    warm_up, timed = (10, 100) if is_cuda else (1, 1)
    for number in range(warm_up + timed):
        if number == warm_up:
            started = time.perf_counter()
        step(number)
    return (time.perf_counter() - started) / timed


@pytest.mark.parametrize("compiled", [False, True])
def test_step(benchmark, report, device, compiled):
    is_cuda = device == "cuda"
    if compiled and not is_cuda:
        pytest.skip("compiling takes minutes")
    size = 32 if SMALL else 256
    tiles = np.random.default_rng(0).integers(256, size=(8, size + 30, size + 30, 3), dtype=np.uint8)
    parameters = resolve_preset(TranslateSettings(), size, 0.5, 4)
    inputs = TrainingInputs(parameters, ["a", "b"], tiles, [4, 4])
    stepper = make_stepper(inputs, Ranks.of_this_process(device), LoopSettings(compile=compiled))
    draws = torch.from_numpy(draw_steps(inputs.counts, inputs.parameters.steps, 1, 30, 0)).to(device)
    plain, (a, b) = PlainCycleGAN(device), torch.rand(2, 1, 3, size, size, device=device)
    with cudnn_benchmark():
        theirs = seconds_per_step(lambda _: plain.step(a, b), is_cuda)
        ours = benchmark.pedantic(seconds_per_step, [lambda at: stepper([draws[at]], 2e-4)["loss"].item(), is_cuda])
    report("plain float32, ms a step", 1000 * theirs)
    report("ms a step", 1000 * ours)
    report("times the plain step", theirs / ours, "3" if is_cuda else "")


@pytest.mark.parametrize(("seed", "differ"), [*((seed, True) for seed in range(5)), (0, False)])
def test_nuclei_move(benchmark, report, tmp_path, seed, differ):
    """Where the classes do not differ, whatever moves is the networks' own doing."""
    run, _ = tumour_run(tmp_path, 40, 16, LOOKS if differ else dict.fromkeys(LOOKS, LOOKS["positive"]))
    command(benchmark, report, "translate", run, "--preset", "small", "--seed", seed)
    result = Result(run / "translate")
    for each in result.json("metrics.json")["changes"]:
        if each["measure"] in ("count", "area"):
            target = "from {before:.1f} toward {target_mean:.1f}".format(**each)
            report("{measure}, made {target}".format(**each), each["after"], target)
            assert each["toward"] or not differ
    paired = result.table("comparison.csv").query("test == 'paired t' and measure in ('count', 'area')")
    report("-log10 of the largest Holm p", -np.log10(paired.p_holm.max()))


def test_expression(benchmark, report, tmp_path):
    rng, names = np.random.default_rng(0), [f"s{number}" for number in range(500)]
    with (tmp_path / "counts.tsv").open("w") as file:
        print("gene", *names, sep="\t", file=file)
        for number, mean in enumerate(np.exp(rng.normal(3, 3, 60_000))):
            print("\t".join([f"ENSG{number:011}", *map(str, rng.poisson(mean, len(names)).tolist())]), file=file)
    table = pd.DataFrame({"slide_id": names, "patient_id": names, "p16": rng.choice(list(LOOKS), len(names))})
    table.to_csv(tmp_path / "table.csv", index=False)
    run = feature_run(tmp_path / "run", dict.fromkeys(names, np.ones((1, 4)))).path
    files = "--counts", tmp_path / "counts.tsv", "--table", tmp_path / "table.csv"
    command(benchmark, report, "expression", run, *files, "--label", "p16")
    assert Result(run / "expression").facts["genes"] == 60_000
