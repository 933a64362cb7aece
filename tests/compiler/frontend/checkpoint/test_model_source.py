import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants
from onnx import TensorProto, helper, numpy_helper
from onnx.external_data_helper import set_external_data

import tvm_qwen
from checkpoint_files import CHECKPOINTS, Recorder
from gguf_files import save, save_as_gguf
from tvm_qwen.compiler.frontend.checkpoint.checkpoint import Checkpoint
from tvm_qwen.compiler.frontend.hub import HubUnavailableError
from tvm_qwen.compiler.frontend.onnx.model import read_model
from tvm_qwen.compiler.frontend.source import resolve, with_defaults
from tvm_qwen.system.errors import InputError


class HubHandler(BaseHTTPRequestHandler):
    """Serves `server.files` as the repository owner/model, or fails with `server.failure`."""

    def do_HEAD(self):
        repo, _, rest = self.path.partition("/resolve/")
        self.name = rest.partition("/")[2]
        self.body = self.server.files.get(self.name, b"")
        if is_listing := repo.startswith("/api/models/"):
            repo = repo.removeprefix("/api/models")
            files = [{"rfilename": name} for name in self.server.files]
            listing = {"id": repo, "sha": self.server.commit, "siblings": files}
            self.body = json.dumps(listing).encode()
        if self.server.failure:
            status, code = self.server.failure
        elif repo != "/owner/model":
            status, code = 404, "RepoNotFound"
        elif not is_listing and self.name not in self.server.files:
            status, code = 404, self.server.absent_code
        else:
            status, code = 200, ""
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", self.server.commit)
        self.send_header("ETag", hashlib.sha256(self.body).hexdigest())
        self.send_header("Content-Length", len(self.body))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        if self.name:
            self.server.downloads.append(self.name)
        self.wfile.write(self.body)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path_factory):
    """A hub on loopback and an empty cache, so that no test here can reach the real ones."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.files, server.downloads, server.failure = {}, [], None
        server.absent_code, server.commit = "EntryNotFound", "c0" * 20
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path_factory.mktemp("cache")),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def files_of(name):
    return {path.name: path.read_bytes() for path in (CHECKPOINTS / name).iterdir()}


def go_down(hub):
    hub.shutdown()
    hub.server_close()


def test_local_models(tmp_path):
    assert resolve(str(CHECKPOINTS / "llama")) == CHECKPOINTS / "llama"
    graph = tmp_path / "a, é.ONNX"
    graph.touch()
    (tmp_path / "config.json").touch()
    assert resolve(graph) == graph
    assert resolve(tmp_path) == graph


@pytest.mark.parametrize(
    ("files", "model", "cause"),
    [
        ([], "out/model.onnx", "does not exist"),
        ([], "./owner/model", "does not exist"),
        ([], "", "empty"),
        ([], "x" * 5000, "too long"),
        ([], ".", "no config.json"),
        (["a.onnx", "b.onnx"], ".", "a.onnx, b.onnx"),
        (["model.safetensors"], "model.safetensors", "Give its folder"),
        (["model.pt"], "model.pt", "not a model"),
        ([], "owner/mo--del", "valid hub id"),
        ([], "owner/other", "Check the spelling"),
        ([], "owner/model", "no config.json"),
        ([], "owner/model:Q8_0", "owner/model has no GGUF model"),
        ([], "owner/other:Q8_0", "Check the spelling"),
        ([], "owner/mo--del:Q8_0", "valid hub id"),
    ],
    ids=range(14),
)
def test_what_is_no_model_is_refused(files, model, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in files:
        (tmp_path / name).touch()
    with pytest.raises(InputError, match=cause):
        resolve(model)


@pytest.mark.parametrize("name", ["qwen3", "llama"])
def test_only_needed_files_are_downloaded_and_then_work_offline(name, hub, capfd):
    hub.files = files_of(name) | {"pytorch_model.bin": b"pickle", "onnx/model.onnx": b"graph"}
    progress = Recorder()
    folder = resolve("owner/model", progress)

    assert sorted(hub.downloads) == sorted(files_of(name).keys() - {"expected.npz"})
    assert Checkpoint.open(folder).config == Checkpoint.open(CHECKPOINTS / name).config
    size = len(hub.files[hub.downloads[-1]])
    assert progress.steps[-1] == (f"download {hub.downloads[-1]}", size, size)
    assert capfd.readouterr() == ("", "")
    go_down(hub)
    assert resolve("owner/model") == folder


def test_mirror_that_answers_a_bare_404_for_absent_files(hub):
    hub.files, hub.absent_code = files_of("llama"), ""
    assert Checkpoint.open(resolve("owner/model")).family.model_type == "llama"


def test_unsupported_model_is_refused_before_its_weights_are_downloaded(hub):
    hub.files = {"config.json": b'{"model_type": "gpt2"}', "model.safetensors": b"large"}
    with pytest.raises(InputError, match="model_type"):
        resolve("owner/model")
    assert hub.downloads == ["config.json"]


def test_an_adapter_and_a_tokenizer_of_several_files_are_downloaded(hub):
    names = ["vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json"]
    names += ["adapter_config.json", "adapter_model.safetensors"]
    hub.files = files_of("llama") | {name: name.encode() for name in names}
    folder = resolve("owner/model")
    assert [(folder / name).read_text() for name in names] == names


def test_the_modules_of_an_embedding_model_are_downloaded(hub):
    source = CHECKPOINTS.with_name("embeddings") / "every-module"
    paths = filter(Path.is_file, source.rglob("*"))
    hub.files = files_of("qwen3") | {str(p.relative_to(source)): p.read_bytes() for p in paths}
    assert Checkpoint.open(resolve("owner/model")).embedding.width == 8


def graph_with_data(*locations):
    """The last tensor is an attribute in a branch, and the others are initializers."""
    tensors = [numpy_helper.from_array(np.float32([0]), f"w{n}") for n in range(len(locations))]
    for tensor, location in zip(tensors, locations, strict=True):
        set_external_data(tensor, location)
        tensor.ClearField("raw_data")
    constant = helper.make_node("Constant", [], ["y"], value=tensors.pop())
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, [1])
    branch = helper.make_graph([constant], "branch", [], [y])
    choice = helper.make_node("If", ["c"], ["y"], then_branch=branch, else_branch=branch)
    return helper.make_model(helper.make_graph([choice], "", [], [y], tensors)).SerializeToString()


@pytest.mark.parametrize(
    ("config", "folder", "absent_code"),
    [(True, "onnx/", "EntryNotFound"), (False, "onnx/", "EntryNotFound"), (False, "", "")],
)
def test_an_onnx_file_comes_with_the_data_that_it_names(hub, config, folder, absent_code):
    names = ["model.onnx_data", "model.onnx_data_1", "weights/last.bin"]
    needed = {folder + name: name.encode() for name in names}
    needed[f"{folder}model.onnx"] = graph_with_data(*names)
    needed |= {"config.json": b'{"model_type": "bert"}'} if config else {}
    hub.files, hub.absent_code = needed | {f"{folder}model.onnx.data": b"unused"}, absent_code
    graph = resolve("owner/model")
    assert sorted(hub.downloads) == sorted(needed)
    assert {n: p.read_text() for n, p in read_model(graph).store.files.items()} == {
        name: name for name in names
    }
    go_down(hub)
    assert resolve("owner/model") == graph


def test_data_that_the_repository_lacks_or_that_lies_outside_it(hub):
    hub.files = {"onnx/model.onnx": graph_with_data("model.onnx_data_1")}
    with pytest.raises(InputError, match=r"has no onnx/model\.onnx_data_1"):
        resolve("owner/model")
    hub.files = {"model.onnx": graph_with_data("../secret")}
    with pytest.raises(InputError, match="outside the model's folder"):
        read_model(resolve("owner/model"))


def test_repository_with_only_pickles(hub):
    hub.files = {"config.json": files_of("llama")["config.json"], "pytorch_model.bin": b"pickle"}
    with pytest.raises(InputError, match="no safetensors"):
        resolve("owner/model")


@pytest.mark.parametrize(
    ("failure", "kind", "cause"),
    [((403, "GatedRepo"), InputError, "gated"), ((503, ""), HubUnavailableError, "status 503")],
)
def test_refusal_by_the_hub(failure, kind, cause, hub):
    hub.failure = failure
    with pytest.raises(kind, match=cause):
        resolve("owner/model")


def test_no_hub_and_no_weights_in_the_cache(hub):
    hub.files = files_of("qwen3")
    (resolve("owner/model") / "model.safetensors").unlink()
    go_down(hub)
    for model in ["owner/model", "owner/other"]:
        with pytest.raises(HubUnavailableError, match="downloading it failed"):
            resolve(model)


SPLIT = [f"Q6_K/m-0000{part}-of-00002.gguf" for part in (1, 2)]
BESIDE = ["README.md", "config.json", "m.imatrix.gguf", "a-mmproj-F16.gguf", "a-mtp-Q8_0.gguf"]
MODELS = ["m-BF16.gguf", "m-Q4_K_M.gguf", "m-Q4_K_S.gguf", "m.f16.gguf", "m-UD-Q8_0.gguf", *SPLIT]


def serve(hub, *names):
    hub.files = {name: name.encode() for name in names}


@pytest.mark.parametrize(
    ("tag", "absent", "expected"),
    [
        (":q4_k_s", [], ["m-Q4_K_S.gguf"]),
        (":F16", [], ["m.f16.gguf"]),
        (":UD-Q8_0", [], ["m-UD-Q8_0.gguf"]),
        (":m-BF16.gguf", [], ["m-BF16.gguf"]),
        (":Q6_K", [], SPLIT),
        ("", [], ["m-Q4_K_M.gguf"]),
        ("", ["m-Q4_K_M.gguf"], ["m-UD-Q8_0.gguf"]),
        ("", ["m-Q4_K_M.gguf", "m-UD-Q8_0.gguf", *SPLIT], ["m-BF16.gguf"]),
    ],
)
def test_a_tag_fetches_one_gguf_model_which_then_works_offline(tag, absent, expected, hub):
    serve(hub, *BESIDE, *(name for name in MODELS if name not in absent))
    progress = Recorder()
    path = resolve(f"owner/model{tag}", progress)
    assert (hub.downloads, path.read_text()) == (expected, expected[0])
    assert progress.notes == [f"Using {path.name} for owner/model{tag}."]
    go_down(hub)
    assert resolve(f"owner/model{tag}") == path


def test_an_unknown_tag_lists_those_on_offer_and_each_of_them_works(hub):
    serve(hub, *BESIDE, *MODELS, "old/m-BF16.gguf")
    tags = ["Q6_K", "BF16", "Q4_K_M", "Q4_K_S", "Q8_0", "F16", "old/m-BF16.gguf"]
    with pytest.raises(InputError, match=f"owner/model has these tags: {', '.join(tags)}.$"):
        resolve("owner/model:Q4_K")
    assert not hub.downloads
    assert len({resolve(f"owner/model:{tag}") for tag in tags}) == len(tags)


def test_a_checkpoint_comes_first_unless_there_is_a_tag(hub):
    hub.files = files_of("llama") | {"m-Q8_0.gguf": b"GGUF"}
    assert resolve("owner/model").is_dir()
    assert resolve("owner/model:Q8_0").name == "m-Q8_0.gguf"


def test_offline_the_tags_are_those_of_every_cached_commit(hub, monkeypatch):
    serve(hub, *MODELS)
    older = resolve("owner/model:F16"), resolve("owner/model:Q8_0")
    hub.commit = "a1" * 20
    newer = resolve("owner/model:Q8_0")
    resolve("owner/model:Q6_K").with_name("m-00002-of-00002.gguf").unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert resolve("owner/model:F16") == older[0]
    assert resolve("owner/model:Q8_0") == newer != older[1]
    with pytest.raises(HubUnavailableError, match=r"OFFLINE is set. The cache has .*Q8_0, F16"):
        resolve("owner/model:Q4_K_M")
    with pytest.raises(HubUnavailableError, match="OFFLINE is set"):
        resolve("owner/model:Q6_K")


def test_a_split_model_that_lacks_a_part_is_refused_before_any_is_fetched(hub):
    serve(hub, SPLIT[0])
    with pytest.raises(InputError, match=f"has no {SPLIT[1]}"):
        resolve("owner/model:Q6_K")
    assert not hub.downloads


def test_a_local_path_may_hold_a_colon(hub, tmp_path, monkeypatch):
    serve(hub, *MODELS)
    monkeypatch.chdir(tmp_path)
    (path := Path("owner/model:F16")).parent.mkdir()
    path.write_bytes(b"GGUF")
    assert resolve("owner/model:F16") == path


def test_a_split_model_opens_from_the_cache(hub, tmp_path):
    save_as_gguf("qwen3", tmp_path / "m-F32.gguf", split_max_tensors=20)
    hub.files = {f"large/{path.name}": path.read_bytes() for path in tmp_path.iterdir()}
    assert tvm_qwen.inspect("owner/model:f32").extras["language_model"]
    assert len(hub.downloads) == len(hub.files) > 1


@pytest.mark.parametrize("hub_id", ["owner/model", "owner/model:Q4_0"])
def test_a_file_on_the_hub_sets_the_default_numerics(hub_id, hub, tmp_path):
    tensors = {"blk.0.ffn_up.weight": np.ones((2, 32), np.float32)}
    path = save(
        tmp_path / "m-Q4_0.gguf", {"general.architecture": "llama"}, tensors, lambda _: "Q4_0"
    )
    hub.files = {path.name: path.read_bytes()}
    assert with_defaults(hub_id, {}) == {"numerics": "int4"}
