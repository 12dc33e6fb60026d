import shutil
import warnings
from contextlib import contextmanager
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

import tilestream as ts
from tests.support.classify import QUICK, succeeds
from tilestream.demo.slides import write_slide

ODD_ID = """<img src=x onerror=alert(1)> "é' #1?%20&{z}"""


@contextmanager
def serving(run, **options):
    """A client that has the token of a new viewer."""
    with ts.view(run, no_browser=True, **options) as viewer:
        origin, token = viewer.url.split("/?token=")
        with httpx.Client(base_url=origin, trust_env=False, timeout=60) as client:
            client.get("/rows", params={"token": token}).raise_for_status()
            client.viewer = viewer
            yield client


@pytest.fixture(scope="session")
def analysed(tmp_path_factory, synthetic, slide_file):
    """The synthetic run with three results, and four slides more: one with an odd id, one moved, empty and failed."""
    folder = tmp_path_factory.mktemp("viewer")
    run, slides, moved = folder / "run", folder / "slides", folder / "moved"
    shutil.copytree(synthetic.run.path, run)
    slides.mkdir(), moved.mkdir()
    shutil.copy(slide_file, slides / f"{ODD_ID}.svs")
    write_slide(slides / "gone.svs", ts.open_slide(slide_file).read(300, 300, 700, 600).numpy(), 0.5)
    write_slide(slides / "white.svs", np.full((400, 500, 3), 242, np.uint8), 0.5)
    (slides / "unreadable.svs").write_bytes(b"no slide")
    with warnings.catch_warnings(action="ignore"):
        ts.embed(slides, run, "tilestream.demo.encoder:small", size=128, workers=0, device="cpu", quiet=True)
    (slides / "gone.svs").rename(moved / "gone.svs")
    labelled = "--table", synthetic.table, "--annotations", synthetic.annotations, "--device", "cpu"
    succeeds("cluster", run, "--k", 3, "--pca", 4, "--maps", 0, "--umap", 0, "--device", "cpu")
    succeeds("classify", run, *labelled, "--label", "p16", *QUICK, "--epochs", 1)
    with pytest.warns(UserWarning, match="could not be scored"):
        ts.filter(run, table=synthetic.table, annotations=synthetic.annotations, device="cpu")
    return SimpleNamespace(run=ts.open_run(run), moved=moved, annotations=synthetic.annotations)


@pytest.fixture(scope="session")
def client(analysed):
    with serving(analysed.run) as client:
        yield client
