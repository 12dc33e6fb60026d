import os
import re
import signal
import socket
import subprocess
import sys
from queue import SimpleQueue

import httpx
import nicegui
import numpy as np
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

import tilestream as ts
from tests.reporting.viewer.conftest import serving
from tests.support.command import tilestream
from tests.support.runs import feature_run

SOCKET = "/_nicegui_ws/socket.io/?EIO=4&transport="
PATHS = [
    *(
        "/",
        "/slide?id=demo-1",
        "/rows",
        "/mask?id=demo-1",
        "/map/0/0/0?id=demo-1",
        "/map/0/0/0?id=demo-1&overlay=focus",
    ),
    *(f"/_nicegui/{nicegui.__version__}/static/nicegui.js", f"{SOCKET}polling"),
]


@pytest.fixture
def small_run(tmp_path):
    return feature_run(tmp_path / "run", {"a": np.eye(4)}).path


def test_every_request_needs_the_token_or_its_cookie(client):
    token = client.viewer.url.partition("token=")[2]
    (cookie,) = client.cookies
    with httpx.Client(base_url=client.base_url, trust_env=False) as stranger:
        for path in [*PATHS, "/favicon.ico", "/nothing"]:
            separator = "&" if "?" in path else "?"
            assert stranger.get(path).status_code == stranger.post(path).status_code == 401
            for wrong in ("", token[:-1], "é"):
                assert stranger.get(f"{path}{separator}token={wrong}").status_code == 401
            assert stranger.get(path, headers={"Cookie": f"{cookie}=wrong"}).status_code == 401
        assert not stranger.cookies
        answer = stranger.get("/", params={"token": token})
        assert answer.status_code == 200
        assert {"HttpOnly", "SameSite=Lax"} <= set(answer.headers["set-cookie"].split("; "))
        assert [stranger.get(path).status_code for path in PATHS] == [200] * len(PATHS)
        assert stranger.get(PATHS[-1], headers={"Origin": "http://127.0.0.1:1"}).status_code == 403
        forwarded = {"Host": "localhost:9000", "Origin": "http://localhost:9000"}
        assert stranger.get(PATHS[-1], headers=forwarded).status_code == 200


def test_the_websocket_needs_the_cookie_and_the_viewers_own_origin(client):
    own, cookie = f"http://127.0.0.1:{client.viewer.port}", {"Cookie": "=".join(*client.cookies.items())}
    address = own.replace("http", "ws") + f"{SOCKET}websocket"
    for origin, headers in ((own, {}), ("http://127.0.0.1:1", cookie), ("null", cookie)):
        with pytest.raises(InvalidStatus, match="403"):
            connect(address, origin=origin, additional_headers=headers, proxy=None)
    with connect(address, origin=own, additional_headers=cookie, proxy=None) as websocket:
        assert "sid" in websocket.recv()


def test_only_the_runs_own_slides_are_served(client, analysed):
    picture = analysed.run.path / "masks/demo-1"
    for name in ("../masks/demo-1", "./demo-1", str(picture), analysed.run.record("demo-1")["path"], "", "\0"):
        for path in ("/slide", "/mask", "/tile", "/map/0/0/0"):
            assert client.get(path, params={"id": name, "x": 0, "y": 0}).status_code == 404
    for position in ("0/-1/0", "0/3/0", "3/0/0", "-9/0/0", "-99999/0/0", f"0/{10**400}/0"):
        assert client.get(f"/map/{position}?id=demo-1").status_code == 404
    for path in ("/map/0/0/0?id=demo-1&overlay=label", "/tile?id=demo-1&x=1&y=1", "/run.json", "/openapi.json"):
        assert client.get(path).status_code == 404


def test_two_viewers_keep_their_own_runs_and_cookies(client, small_run):
    with serving(small_run) as other:
        assert [row["id"] for row in other.get("/rows").json()] == ["a"]
        assert set(other.cookies).isdisjoint(client.cookies)
        other.cookies = client.cookies
        assert other.get("/rows").status_code == 401
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", other.viewer.port))


def test_the_address_given_to_the_browser_works_once(small_run, monkeypatch):
    opened = SimpleQueue()
    monkeypatch.setattr("webbrowser.open", opened.put)
    with ts.view(small_run) as viewer:
        address = opened.get(timeout=30)
        assert address != viewer.url
        assert [httpx.get(address, trust_env=False).status_code for _ in range(2)] == [200, 401]


def test_bad_input_gets_one_line(client, small_run, tmp_path, monkeypatch):
    def refusal(*arguments):
        done = tilestream("view", *arguments, "--no-browser")
        assert done.status == 2 and done.err.count("\n") == 1
        return done.err

    port = client.viewer.port
    assert f"port {port} (Address already in use); give another --port" in refusal(small_run, "--port", port)
    assert "--port must be from 0 to 65535" in refusal(small_run, "--port", 70000)
    assert "is not a run" in refusal(tmp_path)
    assert "check the path given for annotations" in refusal(small_run, "--annotations", tmp_path / "none")
    monkeypatch.setitem(sys.modules, "nicegui", None)
    assert "pip install 'nicegui>=" in refusal(small_run)


def test_the_command_listens_on_loopback_writes_nothing_and_ends_on_ctrl_c(small_run, tmp_path):
    psutil, files = pytest.importorskip("psutil"), set(tmp_path.rglob("*"))
    command = [sys.executable, "-m", "tilestream", "view", "run", "--no-browser"]
    # A shell that starts the tests in the background would make the command ignore Ctrl-C.
    options = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), "start_new_session": True}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, **options, **pipes) as process:
        try:
            printed = "".join(process.stdout.readline() for _ in range(4))
            url, port = re.search(r"http://127\.0\.0\.1:(\d+)/\S+", printed).group(0, 1)
            assert f"ssh -N -L {port}:127.0.0.1:{port} " in printed
            assert httpx.get(url, trust_env=False, timeout=60).status_code == 200
            listening = [each for each in psutil.Process(process.pid).net_connections() if each.status == "LISTEN"]
            assert [tuple(each.laddr) for each in listening] == [("127.0.0.1", int(port))]
            os.killpg(process.pid, signal.SIGINT)
            assert (*process.communicate(timeout=60), process.returncode) == ("", "", 0)
        finally:
            process.kill()
    assert set(tmp_path.rglob("*")) == files
