import os
import subprocess
import sys

import pytest

from tilestream.core import idle_threads

VARIABLES = "OMP_NUM_THREADS", "OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME", "OPENBLAS_THREAD_TIMEOUT"
# It prints the CPU milliseconds that the process uses while it sleeps after a parallel operation.
PROGRAM = """
import {imports}, time
torch.set_num_threads(2)
tilestream.core.idle_threads._is_busy = lambda: True
tilestream.core.idle_threads.limit_spinning_in_loaded_pytorch()
spent = []
for _ in range(7):
    {operations}
    before = time.process_time()
    time.sleep(0.04)
    spent.append(time.process_time() - before)
print(1000 * sorted(spent)[3])
"""


@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs two cores on Linux")
@pytest.mark.parametrize(
    ("imports", "operations"),
    [
        ("tilestream, torch, numpy", "numpy.ones((300, 300)) @ numpy.ones((300, 300)); torch.ones(1 << 18).exp()"),
        ("torch, tilestream", "torch.ones(1 << 18).exp()"),
    ],
)
def test_idle_threads_sleep_in_either_order_of_imports(imports, operations):
    environment = {name: value for name, value in os.environ.items() if name not in VARIABLES}
    program = PROGRAM.format(imports=imports, operations=operations)
    assert float(subprocess.check_output([sys.executable, "-c", program], env=environment)) < 1.5


@pytest.mark.parametrize("own", [{"OMP_WAIT_POLICY": "active"}, {"GOMP_SPINCOUNT": "5"}, {"KMP_BLOCKTIME": "50"}])
def test_the_settings_of_the_user_stay(monkeypatch, own):
    own = own | {"OPENBLAS_THREAD_TIMEOUT": "25"}
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", environment := dict(own))
        idle_threads.limit_spinning()
    assert environment == own


@pytest.mark.parametrize(
    ("load", "own_cpus", "expected"),
    [
        ("0.10 0.10 0.10 1/200 77", 8, False),
        ("7.90 7.90 7.90 1/200 77", 8, False),  # A job has just ended.
        ("0.10 0.10 0.10 6/200 77", 8, False),  # The other tasks are brief.
        ("4.00 4.00 4.00 5/200 77", 8, True),
        ("4.00 4.00 4.00 5/200 77", 2, False),
        ("", 8, False),
    ],
)
def test_a_machine_is_busy_when_others_keep_using_its_cpus(monkeypatch, tmp_path, load, own_cpus, expected):
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(own_cpus)), raising=False)
    (tmp_path / "loadavg").write_text(load)
    assert idle_threads._is_busy(tmp_path / "loadavg") == expected
