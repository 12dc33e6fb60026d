"""The steps of `make gpu-check`, in order. Each test belongs to the step with the longest selector that matches it."""

from dataclasses import dataclass


@dataclass
class Step:
    name: str
    seconds: float
    """The time limit."""
    selectors: list[str]
    """Folders, files or tests, as pytest writes them."""
    prepares: list[str] | None = None
    """The steps whose files or compiled code this one makes. It runs whenever one of them has to."""


def step(name, seconds, folder, *selectors, prepares=None):
    """The selectors are relative to `folder`. An empty one takes whatever no other step takes there."""
    return Step(name, seconds, [f"{folder}/{each}" for each in selectors], prepares)


SANITIZER = "kernels/test_tools.py::test_compute_sanitizer_finds_nothing"

# What everything depends on comes first, then what has never run on a GPU, and then what has passed on one before.
TESTS = [
    step("basics", 120, "tests", "core/", "diagnostics/test_commands.py::test_doctor_decodes_a_slide"),
    step("kernels", 180, "tests", "kernels/"),
    step("stream", 180, "tests", "stream/", "stain/", "tiling/", "storage/"),
    step("encoders", 180, "tests", "encoders/", "embedding/"),
    step("training", 180, "tests", "training/", "pretraining/"),
    step("clusters", 180, "tests", "analyses/common/", "analyses/clusters/"),
    step("classify", 180, "tests", "analyses/classify/", "analyses/translate/"),
    step("analyses", 180, "tests", "analyses/"),
    step("memcheck", 180, "tests", f"{SANITIZER}[memcheck]"),
    step("racecheck", 180, "tests", f"{SANITIZER}[racecheck]"),
    step("slides", 180, "tests", "slides/", ""),
]

# The rows of the table of targets in docs/speed.md.
TARGETS = [
    step("jpeg", 70, "benchmarks", "test_real_tiles.py::test_stream[cuda-20x]"),
    step("jpeg-40x", 50, "benchmarks", "test_real_tiles.py::test_stream[cuda-40x]"),
    step("jpeg2000", 60, "benchmarks", "test_real_tiles.py::test_stream[cuda-jpeg2000]"),
    step("random", 70, "benchmarks", "test_pretraining.py::test_random_tiles"),
    step("resnet50", 70, "benchmarks", "test_real_tiles.py::test_embed"),
    step("em", 40, "benchmarks", "test_mixture.py"),
    step("cold-disk", 60, "benchmarks", "test_real_tiles.py::test_cold_disk"),
    step("memory", 90, "benchmarks", "test_real_tiles.py::test_memory", "test_encoders.py::test_16_gb_card"),
    step("vit-large", 120, "benchmarks", "test_encoders.py::test_vit_large"),
    step("moco", 240, "benchmarks", "test_pretraining.py::test_inception[compiled]"),
]

OTHER_BENCHMARKS = [
    step("pretraining", 150, "benchmarks", "test_pretraining.py"),
    step("formats", 180, "benchmarks", "test_formats.py"),
    step("small-slides", 90, "benchmarks", "test_overnight.py"),
    step("clam", 240, "benchmarks", "test_classify.py"),
    step("cyclegan", 240, "benchmarks", "test_translate.py"),
    step("cluster-job", 400, "benchmarks", "test_clusters.py"),
    step("survival", 300, "benchmarks", "test_survival.py"),
    step("interfaces", 300, "benchmarks", "test_interfaces.py"),
    step("scaling", 300, "benchmarks", "test_scaling.py"),
    step("engine", 240, "benchmarks", "test_engine.py"),
    step("dinov2", 400, "benchmarks", "test_dinov2.py"),
    step("encoder-rates", 400, "benchmarks", "test_encoders.py::test_from_slides_at_the_rate_of_the_encoder"),
    step("pool", 240, "benchmarks", "test_pool.py::test_mean"),
    step("others", 400, "benchmarks", ""),
]

BENCHMARKS = TARGETS + OTHER_BENCHMARKS

# These run beside the tests, where they disturb no measurement.
PREPARATIONS = [
    step(
        "write-slides",
        180,
        "benchmarks",
        "test_real_tiles.py::test_write_slides",
        prepares=[each.name for each in TARGETS if each.name != "em"]
        + ["pretraining", "formats", "small-slides", "dinov2", "encoder-rates"],
    ),
    step("compile-vit", 180, "benchmarks", "test_encoders.py::test_compile", prepares=["vit-large"]),
    step("compile-moco", 180, "benchmarks", "test_pretraining.py::test_compile", prepares=["moco"]),
]

STEPS = TESTS + PREPARATIONS + BENCHMARKS


def owner(test, steps):
    """Return the step and the selector that a test or a file belongs to, or None."""
    matches = [
        (each, selector)
        for each in steps
        for selector in each.selectors
        if test == selector
        or test.startswith(selector if selector.endswith("/") else (f"{selector}::", f"{selector}["))
    ]
    return max(matches, key=lambda match: len(match[1]), default=None)


def files_of(step, steps, root):
    """The files that pytest must collect to find a step's tests."""
    files = []
    for selector in step.selectors:
        if selector.endswith("/"):
            found = sorted(path.relative_to(root).as_posix() for path in (root / selector).rglob("test_*.py"))
            files += [file for file in found if owner(file, steps)[1] == selector]
        else:
            files.append(selector.partition("::")[0])
    return files
