"""Hub names, with the real client against a mock of the Hub on loopback."""

import hashlib
import http.server
import json
import threading
from urllib.parse import unquote, urlparse

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save

from isotrain import Engine, InputError, IsotrainError
from isotrain.formats import hub as hub_names
from isotrain.formats import open_checkpoint
from tests.formats.helpers import assert_identical, read_all, save_hf, to
from tests.harness import run_ranks

COMMIT = "a" * 40
TENSORS = {"weight": torch.tensor([[1.0, 2.0]])}
SINGLE = {"config.json": b"{}", "model.safetensors": save(TENSORS)}


def sharded(name):
    index = json.dumps({"weight_map": {"weight": name}}).encode()
    return {"config.json": b"{}", "model.safetensors.index.json": index, name: save(TENSORS)}


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, path = self.server, unquote(urlparse(self.path).path)
        hub.requests.append(f"{self.command} {path}")
        status, body, headers = 200, b"", {"X-Repo-Commit": COMMIT}
        if "/team/model" not in path:
            status, headers = 404, {"X-Error-Code": "RepoNotFound"}
        elif hub.failures:
            status, headers = hub.failures.pop(0)
        elif "/tree/" in path:
            rows = [{"type": "file", "path": n, "size": 1, "oid": "0"} for n in hub.files]
            body = json.dumps(rows).encode()
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in hub.files]
            body = json.dumps({"id": "team/model", "sha": COMMIT, "siblings": siblings}).encode()
        elif hub.gated:
            status, headers = 401, {"X-Error-Code": "GatedRepo"}
        else:
            body = hub.files[path.split("/", 5)[5]]
        self.send_response(status)
        headers |= {"ETag": f'"{hashlib.sha1(body).hexdigest()}"', "Content-Length": len(body)}
        for key, value in headers.items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET


def point_at(url, cache, set_value=setattr):
    set_value(constants, "ENDPOINT", url)
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    set_value(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    set_value(constants, "HF_HUB_CACHE", str(cache))
    set_value(constants, "HF_HUB_OFFLINE", False)
    for switch in ("TELEMETRY", "XET", "IMPLICIT_TOKEN"):
        set_value(constants, f"HF_HUB_DISABLE_{switch}", True)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    vars(server).update(files=SINGLE, failures=[], gated=False, requests=[], waits=[])
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    point_at(server.url, tmp_path / "cache", monkeypatch.setattr)
    monkeypatch.setattr(hub_names, "sleep", server.waits.append)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    yield server
    server.shutdown()
    server.server_close()


def downloads(hub):
    gets = [request for request in hub.requests if request.startswith("GET /team")]
    return sorted(request.split("/", 5)[5] for request in gets)


@pytest.mark.parametrize(
    "files",
    [
        sharded("model.safetensors-00001-of-00001.safetensors"),
        sharded("parts/model_00001-of-00001.safetensors"),
        {"adapter_config.json": b"{}", "adapter_model.safetensors": save(TENSORS)},
    ],
)
def test_the_weights_and_their_side_files_are_fetched_and_nothing_else(hub, files):
    hub.files = files | {"onnx/config.json": b"{}", "consolidated.safetensors": b"", "a.gguf": b""}
    assert_identical(read_all("team/model@v2"), TENSORS)
    assert downloads(hub) == sorted(files)
    assert "GET /api/models/team/model/revision/v2" in hub.requests


def test_mlcs_index_names_its_shards(hub, tmp_path):
    folder = to(save_hf(tmp_path / "in", TENSORS), tmp_path / "mlc", "mlc")
    hub.files = {file.name: file.read_bytes() for file in folder.iterdir()}
    assert_identical(read_all("team/model"), TENSORS)


def test_what_another_library_cached_opens_offline_and_while_the_hub_is_down(hub, monkeypatch):
    hub.files = sharded("part.safetensors") | {"tokenizer.model": b"never fetched"}
    huggingface_hub.snapshot_download("team/model", allow_patterns="*.json")
    hub.failures = [(503, {})] * 5
    with pytest.raises(IsotrainError, match="busy or down"):  # The shard is not cached yet.
        open_checkpoint("team/model")
    huggingface_hub.snapshot_download("team/model", ignore_patterns="tokenizer*")
    hub.failures, hub.waits[:] = [(503, {})], []
    assert_identical(read_all("team/model"), TENSORS)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert_identical(read_all("team/model"), TENSORS)
    assert (hub_names.download_side_files("team/model") / "config.json").exists()
    with pytest.raises(InputError, match=r"not here or in the cache.*offline"):
        open_checkpoint("team/other")
    assert (hub.requests, hub.waits) == ([], [])


def test_a_busy_hub_is_asked_again_when_it_says(hub):
    hub.failures = [(429, {"Retry-After": 7}), (429, {"RateLimit": '"api";r=0;t=55'}), (502, {})]
    assert_identical(read_all("team/model"), TENSORS)
    assert hub.waits == [7, 55, 8]


@pytest.mark.parametrize(
    ("failures", "waits"), [([(503, {})] * 9, [2, 4, 8, 16]), ([(429, {"Retry-After": 9999})], [])]
)
def test_a_hub_that_stays_down_is_not_the_users_mistake(hub, failures, waits):
    hub.failures = list(failures)
    with pytest.raises(IsotrainError, match="busy or down") as caught:
        open_checkpoint("team/model")
    assert (type(caught.value), hub.waits) == (IsotrainError, waits)


def test_refusals_name_their_cause_at_once(hub, tmp_path):
    hub.gated = True
    with pytest.raises(InputError, match=r"is gated\. Ask for access"):
        open_checkpoint("team/model")
    with pytest.raises(InputError, match="Repository Not Found"):
        open_checkpoint("team/absent")
    hub.files = {"README.md": b""}
    with pytest.raises(InputError, match="has no safetensors"):
        open_checkpoint("team/model")
    (tmp_path / "team").mkdir()
    hub.requests.clear()
    with pytest.raises(InputError, match="does not exist"):  # A mistyped path.
        open_checkpoint("team/model")
    assert (hub.requests, hub.waits) == ([], [])


def load_by_name(url, folder, ranks_per_host):
    engine = Engine()
    number = torch.distributed.get_rank() // ranks_per_host
    point_at(url, folder / f"host{number}")
    model = engine.prepare(torch.nn.Linear(2, 1, bias=False))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("isotrain.runtime.host.identity", lambda: f"host{number}")
        engine.load_weights(model, "team/model")
    return model.weight.tolist()


def test_one_rank_of_each_host_asks_the_hub(hub, tmp_path):
    open_checkpoint("team/model")
    alone = [request for request in hub.requests if "/team/model" in request]
    hub.requests.clear()
    found = run_ranks(load_by_name, 4, hub.url, tmp_path, 2, env={"NO_PROXY": "127.0.0.1"})
    assert found == [TENSORS["weight"].tolist()] * 4
    assert sorted(request for request in hub.requests if "/team/model" in request) == sorted(
        alone * 2
    )
