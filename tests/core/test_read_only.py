"""The package works where neither the installation nor the home folder can be written."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import tilestream
import tilestream_kernels
from tilestream_kernels.caches import ensure_cupy_cache

PROGRAM = """
import os, sys
import tilestream as ts
assert ts.__file__.startswith(os.environ["PYTHONPATH"])
print(sum(len(batch.images) for batch in ts.TileStream(sys.argv[1], device="cpu")))
"""


def test_tiles_stream_with_no_writable_cache(tmp_path, slide_file):
    # Permissions do not stop root, but a file in the place of each cache folder stops everyone.
    for package in (tilestream, tilestream_kernels):
        source = Path(package.__file__).parent
        shutil.copytree(source, tmp_path / "site" / source.name, ignore=shutil.ignore_patterns("__pycache__"))
    for module in list((tmp_path / "site").rglob("__init__.py")):
        (module.parent / "__pycache__").touch()
    (tmp_path / "home").touch()
    (tmp_path / "tmp").mkdir()
    environment = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    environment |= {"HOME": tmp_path / "home", "PYTHONPATH": tmp_path / "site", "TMPDIR": tmp_path / "tmp"}

    printed = subprocess.check_output([sys.executable, "-c", PROGRAM, slide_file], env=environment, text=True)

    assert int(printed) == sum(len(batch.images) for batch in tilestream.TileStream(slide_file, device="cpu")) > 0
    assert not list((tmp_path / "tmp").glob("tilestream-compiled-*"))


def test_cupy_gets_another_cache_only_if_its_own_cannot_be_written(tmp_path, monkeypatch):
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path / "cache"))
    ensure_cupy_cache()
    assert os.environ["CUPY_CACHE_DIR"] == str(tmp_path / "cache")

    (tmp_path / "file").touch()
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path / "file" / "cache"))
    ensure_cupy_cache()
    assert Path(os.environ["CUPY_CACHE_DIR"]).is_dir()
