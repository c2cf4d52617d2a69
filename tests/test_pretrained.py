"""`--gpubench-pretrained`, against a stand-in hub on this machine."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.project import refusal

COMMIT = "0123456789abcdef" * 2 + "01234567"
FILES = {
    "config.json": b"{}",
    "model.safetensors": b"weights",
    "pytorch_model.bin": b"the same again",
    "original/params.json": b"{}",
}
BENCHES = """
    @pytest.mark.gpubench(gpus=2, requires="huggingface_hub.constants")
    @pytest.mark.parametrize("copy", [1, 2])
    def test_takes(gpubench, copy):
        from huggingface_hub import constants
        assert constants.HF_HUB_OFFLINE
        assert (gpubench.pretrained / "model.safetensors").read_text() == "weights"
        gpubench(int)

    def test_leaves(gpubench):
        gpubench(int)
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append((self.command, self.path))
        route = self.path.partition("?")[0]
        files = {"config.json": b"{}"} if "/old" in route else FILES
        if "/absent" in route:
            self.answer(401, b"", {"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in route:
            tree = [
                {
                    "type": "file",
                    "path": name,
                    "size": len(data),
                    "oid": hashlib.sha1(data).hexdigest(),
                }
                for name, data in files.items()
            ]
            self.answer(200, json.dumps(tree).encode())
        elif route.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            self.answer(
                200, json.dumps({"id": "a/b", "sha": COMMIT, "siblings": siblings}).encode()
            )
        elif "/gated" in route:
            self.answer(403, b"", {"X-Error-Code": "GatedRepo"})
        else:
            data = files[route.partition(f"{COMMIT}/")[2]]
            self.answer(
                200, data, {"ETag": hashlib.sha1(data).hexdigest(), "X-Repo-Commit": COMMIT}
            )

    do_HEAD = do_GET

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(project):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        project.env = {name: v for name, v in project.env.items() if not name.startswith("HF_")}
        project.env.update(
            HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}",
            HF_HOME=str(project.path / "hf"),
            HF_HUB_DISABLE_TELEMETRY="1",
            NO_PROXY="127.0.0.1",
            no_proxy="127.0.0.1",
        )
        yield server
        server.shutdown()


def test_weights_are_fetched_once_for_all_workers_and_ranks_are_offline(project, hub):
    options = ("--gpus=2", "--gpubench-steps=1", "--gpubench-pretrained=lab/small")
    result = project.bench(BENCHES).run(*options, "-n2")
    assert result.code == 0
    assert len(set(hub.asked)) == len(hub.asked)
    fetched = [path.rpartition(f"{COMMIT}/")[2] for how, path in hub.asked if how == "GET"]
    assert sorted(name for name in fetched if name in FILES) == ["config.json", "model.safetensors"]
    assert [case["pretrained"] for case in result.cases.values()] == [True, True, False]
    assert "weights:  lab/small@0123456789ab" in result.section("System")

    project.env["HF_HUB_OFFLINE"] = "1"
    hub.asked.clear()
    again = project.run(*options, "-k", "leaves")
    assert (again.code, hub.asked) == (0, [])
    assert "no case of this run took the weights" in again.out

    project.write("baseline.json", again.json_text)
    gated = project.pytest("--gpus=2", "--gpubench-compare=baseline.json")
    assert "pretrained lab/small@0123456789ab -> unset" in refusal(gated)


@pytest.mark.parametrize("name", ["lab/gated", "lab/absent"])
def test_a_gated_or_missing_model_gets_one_line_that_names_the_token(project, hub, name):
    project.env["HF_TOKEN"] = "hf_" + "s" * 34
    result = project.bench(BENCHES).pytest(f"--gpubench-pretrained={name}")
    assert f"cannot fetch {name}: it is gated, private or does not exist" in refusal(result)
    assert "HF_TOKEN" in refusal(result)
    assert "sssss" not in result.out


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("lab/old", "has no safetensors files"),
        ("./no such folder", "neither a folder nor a name"),
        ("test_bench.py", "neither a folder nor a name"),
        ("", "neither a folder nor a name"),
    ],
)
def test_what_holds_no_weights_is_refused(project, hub, given, cause):
    assert cause in refusal(project.bench(BENCHES).pytest(f"--gpubench-pretrained={given}"))


def test_a_folder_and_a_mere_listing_ask_no_hub(project, hub):
    project.bench(BENCHES).write("my models/a/model.safetensors", "weights")
    assert project.collect("--gpubench-pretrained=lab/small").code == 0
    result = project.run("--gpus=2", "--gpubench-steps=1", "--gpubench-pretrained=my models/a")
    assert (result.code, hub.asked) == (0, [])
    assert result.run["settings"]["pretrained"] == str(project.path / "my models/a")
