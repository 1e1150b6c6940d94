"""The playground's guards, against a server that each test starts on this machine."""

import json
from http.client import HTTPConnection

import psutil
import pytest

from rivloom.playground.jobs import Limits
from rivloom.playground.request import Request
from rivloom.playground.uploads import KEPT, Uploads
from rivloom.playground.worker import compiled
from support.playground import serving
from support.tools import ROOT

RELU = "m (float[8] x) => (float[8] y) { y = Relu(x) }"
JSON = {"Content-Type": "application/json"}


def ask(server, path="/compile", body=None, headers=JSON):
    connection = HTTPConnection(*server.server_address, timeout=120)
    content = json.dumps(body) if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, content, headers)
    response = connection.getresponse()
    return response.status, response.read().decode()


@pytest.fixture
def server(tmp_path):
    with serving(tmp_path) as server:
        yield server


def test_it_listens_on_loopback_alone(server):
    assert server.socket.getsockname()[0] == "127.0.0.1"


@pytest.mark.parametrize("body", [None, {"text": RELU}])
@pytest.mark.parametrize(
    "header",
    [
        {"Host": "example.com"},
        {"Host": "127.0.0.1.example.com"},
        {"Host": ""},
        {"Origin": "https://example.com"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
    ],
)
def test_a_foreign_host_or_origin_is_refused(server, header, body):
    assert ask(server, "/compile" if body else "/", body, JSON | header)[0] == 403


def test_its_own_page_is_answered_through_a_tunnel_too(server):
    assert (
        ask(server, "/", headers={"Host": "localhost:9", "Origin": "http://localhost:9"})[0] == 200
    )


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "message"),
    [
        ("/compile", {"text": RELU}, {"Content-Type": "text/plain"}, 415, "application/json"),
        ("/compile", "", JSON | {"Content-Length": str(1 << 21)}, 413, "1.00 MiB"),
        ("/compile", "{", JSON, 400, "Invalid JSON"),
        ("/compile", {"target": "target.toml"}, JSON, 400, "not a built-in target"),
        ("/compile", {"operators": "mine.py"}, JSON, 400, "operators"),
        ("/compile", {"model": "../model.onnx"}, JSON, 400, "model"),
        ("/compile", {"model": "0" * 64 + ".onnx"}, JSON, 400, "Upload it again"),
        (
            "/models/net.pt2",
            "x",
            {"Content-Type": "application/octet-stream"},
            400,
            "can hold code",
        ),
        ("/../pyproject.toml", None, {}, 404, "no such page"),
    ],
)
def test_a_request_can_name_no_file_and_carry_no_code(server, path, body, headers, status, message):
    answer = ask(server, path, body, headers)
    assert answer[0] == status
    assert message in answer[1]


@pytest.mark.parametrize(
    ("limits", "message"),
    [(Limits(0.1, 1 << 32), "over 0.1 s"), (Limits(60, 1 << 24), "over 16.0 MiB")],
)
def test_a_compilation_beyond_a_limit_is_ended(tmp_path, limits, message):
    with serving(tmp_path, limits) as server:
        assert message in ask(server, body={"text": RELU})[1]
    assert not any(
        "rivloom.playground.worker" in x.cmdline()
        for x in psutil.Process().children()
        if x.status() != "zombie"
    )


def test_a_model_cannot_read_a_file_of_the_users_as_its_weights(server, tmp_path):
    (secret := tmp_path / "secret.bin").write_bytes(bytes(32))
    weights = f'<float[8] w = ["location": "{secret}"]>'
    text = f"m (float[8] x) => (float[8] y) {weights} {{ y = Add(x, w) }}"
    assert "its data file" in json.loads(ask(server, body={"text": text})[1])["error"]


def test_old_uploads_make_room(tmp_path):
    uploads = Uploads(tmp_path)
    names = [uploads.add("a.ONNX", bytes([n])) for n in range(KEPT + 3)]
    assert len([*tmp_path.iterdir()]) == KEPT
    assert uploads.path_of(names[-1]).read_bytes() == bytes([KEPT + 2])


EXAMPLES = sorted((ROOT / "src/rivloom/playground/examples").iterdir())


@pytest.mark.parametrize(
    ("example", "settings"),
    [*((each, {}) for each in EXAMPLES), (EXAMPLES[2], {"target": "npu32", "precision": "int8"})],
    ids=lambda each: getattr(each, "stem", None),
)
def test_every_example_verifies(example, settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert compiled(Request(text=example.read_text("utf-8"), run=True, **settings))["verdict"]["ok"]


def test_a_model_without_weights_stays_fp32_at_any_precision(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    answer = compiled(Request(text=RELU, precision="int8", run=True))
    assert answer["verdict"]["ok"]
    assert "stays fp32" in answer["notices"][0]
