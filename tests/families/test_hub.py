"""Downloads, against a hub on loopback whose listing is ahead of the files that it serves."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir

from tenuto import Engine
from tenuto.errors import InvalidInput, NotFound
from tenuto.models.hub import find_folder, find_model
from tenuto.models.speech import voice
from tests.gguf_files import write_gguf

NAME, OLD, NEW, UNSERVED = "maker/model", "a" * 40, "b" * 40, "c" * 40
SHARDS = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
NEEDED = {
    **dict.fromkeys(["config.json", "generation_config.json", "tokenizer_config.json"], b"{}"),
    **dict.fromkeys(["tokenizer.json", "chat_template.jinja", *SHARDS], b"old"),
    "model.safetensors.index.json": json.dumps({"weight_map": dict(enumerate(SHARDS))}).encode(),
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    unneeded = dict.fromkeys(["consolidated.safetensors", "trainer_state.json"], b"")
    hub = SimpleNamespace(main=OLD, commits={OLD: NEEDED | unneeded}, asked=[], gated=False)

    class Mirror(BaseHTTPRequestHandler):
        def do_HEAD(self):
            hub.asked.append(self.path)
            revision, _, name = self.path.partition("/resolve/")[2].partition("/")
            commit = hub.main if revision == "main" else revision
            body = hub.commits.get(commit, {}).get(name)
            if listed := self.path.partition("?")[0].partition("/tree/")[2]:
                files = hub.commits[hub.main if listed == "main" else listed]
                entries = [{"type": "file", "path": each, "size": 1, "oid": ""} for each in files]
                body = json.dumps(entries).encode()
            elif self.path.startswith("/api/"):
                commit, body = UNSERVED, json.dumps({"id": NAME, "sha": UNSERVED}).encode()
            self.send_response(403 if hub.gated else 404 if body is None else 200)
            if hub.gated:
                self.send_header("X-Error-Code", "GatedRepo")
            elif body is not None:
                self.send_header("X-Repo-Commit", commit)
                self.send_header("ETag", hashlib.sha1(body).hexdigest())
                self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD() or b"")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        hub.offline = lambda state=True: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", state)
        hub.offline(False)
        yield hub
        server.shutdown()


def files_in(folder):
    return {path.name for path in folder.iterdir()}


def test_a_model_comes_from_a_lagging_mirror_and_then_needs_no_network(hub, tiny_folder):
    hub.commits[OLD] = {path.name: path.read_bytes() for path in tiny_folder.iterdir()}
    with Engine(NAME) as engine:
        assert engine.session().send("Hi", max_tokens=2).token_ids
    hub.asked.clear()
    assert find_folder(NAME).name == OLD and not hub.asked


GGUF = [
    *("M-Q4_K_M.gguf", "M-Q4_K.gguf", "m.bf16.gguf", "m.f16.gguf", "mmproj-F16.gguf"),
    *(f"UD-Q8_K_XL/M-UD-Q8_K_XL-0000{number}-of-00002.gguf" for number in (1, 2)),
    *("M-Q4_0.gguf", "M-qat-Q4_0.gguf"),
]


def test_a_tag_gives_a_gguf_model_and_then_needs_no_network(hub, tiny_folder, tmp_path):
    (folder := tmp_path / "made").mkdir()
    write_gguf(tiny_folder, folder / "tiny-F32.gguf", part=12)
    hub.commits[OLD] = {path.name: path.read_bytes() for path in folder.iterdir()}
    with Engine(f"{NAME}:F32") as engine:
        assert engine.session().send("Hi", max_tokens=2).token_ids
    hub.asked.clear()
    assert find_model(f"{NAME}:f32").name == "tiny-F32-00001-of-00002.gguf" and not hub.asked


@pytest.mark.parametrize(
    ("tag", "files"),
    [("q4_k", GGUF[1:2]), ("F16", GGUF[3:4]), ("Q8_K_XL", GGUF[5:7]), (GGUF[7], GGUF[7:8])],
)
def test_a_tag_fetches_only_its_own_files_which_serve_offline(hub, tmp_path, tag, files):
    hub.commits[OLD] = {name: name.encode() for name in GGUF}
    assert find_model(f"{NAME}:{tag}").read_text() == files[0]
    assert sorted(path.read_text() for path in tmp_path.rglob("snapshots/**/*.gguf")) == files
    hub.offline()
    assert find_model(f"{NAME}:{tag}").read_text() == files[0]
    with pytest.raises(NotFound, match="would not give it"):
        find_model(f"{NAME}:Q4_K_M")


@pytest.mark.parametrize("config", [{}, {"config.json": b"{}"}])
def test_a_repository_of_gguf_files_says_which_tags_it_has(hub, config):
    hub.commits[OLD] = dict.fromkeys(GGUF, b"old") | config
    tags = "It has BF16, F16, Q4_0, Q4_K, Q4_K_M, UD-Q8_K_XL$"
    with pytest.raises(InvalidInput, match=f"as in {NAME}:Q4_K_M. {tags}"):
        find_model(NAME)
    with pytest.raises(NotFound, match=tags):
        find_model(f"{NAME}:Q5_K_M")
    with pytest.raises(InvalidInput, match=r"several files.*M-Q4_0\.gguf, M-qat-Q4_0\.gguf"):
        find_model(f"{NAME}:Q4_0")


def test_a_tag_keeps_its_commit_until_a_revision_says_otherwise(hub):
    hub.commits[OLD], hub.commits[NEW] = {GGUF[0]: b"old"}, {GGUF[0]: b"new"}
    find_model(f"{NAME}:Q4_K_M")
    hub.main = NEW
    hf_hub_download(NAME, GGUF[0])
    found = [find_model(f"{NAME}:Q4_K_M", each).read_text() for each in (None, "main", OLD, None)]
    assert found == ["old", "new", "old", "old"]


def test_only_what_is_needed_is_fetched_and_what_goes_missing_is_fetched_again(hub):
    folder = find_folder(NAME)
    assert files_in(folder) == set(NEEDED)
    (folder / SHARDS[0]).unlink()
    assert files_in(find_folder(NAME)) == set(NEEDED)


def test_a_name_keeps_its_commit_when_another_program_moves_main(hub, tmp_path):
    find_folder(NAME)
    hub.main, hub.commits[NEW] = NEW, NEEDED | {SHARDS[0]: b"new"}
    for name in NEEDED:
        hf_hub_download(NAME, name)
    revisions = [None, "main", NEW, OLD, None]
    assert [find_folder(NAME, revision=each).name for each in revisions] == [
        OLD,
        NEW,
        NEW,
        OLD,
        OLD,
    ]
    (repository,) = scan_cache_dir(tmp_path).repos
    assert all(each.refs for each in repository.revisions)  # Or `hf cache prune` would delete it.


@pytest.mark.parametrize("revision", ["main", OLD])
def test_another_programs_download_loads_offline_only_if_it_is_whole(hub, revision):
    for name in NEEDED.keys() - {"chat_template.jinja"}:
        hf_hub_download(NAME, name, revision=revision)
    hub.offline()
    with pytest.raises(NotFound, match=r"chat_template\.jinja"):
        find_folder(NAME)
    hub.offline(False)
    hf_hub_download(NAME, "chat_template.jinja", revision=revision)
    hub.offline()
    assert files_in(find_folder(NAME)) == set(NEEDED)


def test_a_partial_cache_is_completed_and_a_model_may_have_no_template(hub):
    hub.commits[OLD].pop("chat_template.jinja")
    hf_hub_download(NAME, "config.json")
    folder = find_folder(NAME)
    assert files_in(folder) == NEEDED.keys() - {"chat_template.jinja"}
    hub.offline()
    assert find_folder(NAME) == folder


def test_voices_and_adapters_come_the_same_way(hub):
    onnx = "en/en_US/ada/low/en_US-ada-low.onnx"
    adapter = {"adapter_config.json", "adapter_model.safetensors"}
    template = {"chat_template.jinja", "tokenizer_config.json"}
    hub.commits[OLD] |= dict.fromkeys([onnx, f"{onnx}.json", *adapter], b"{}")
    for _ in range(2):
        hub.asked.clear()
        assert len(files_in(voice._find("en_US-ada-low").parent)) == 2
        assert files_in(find_folder(NAME, "adapter")) == adapter | template
    assert not hub.asked


def test_what_cannot_be_had_says_why(hub, tiny_folder):
    with pytest.raises(NotFound, match=r"at v9 .*404"):
        find_folder(NAME, revision="v9")
    with pytest.raises(InvalidInput, match="a branch, a tag or a commit"):
        find_folder(NAME, revision="../other")
    with pytest.raises(InvalidInput, match="has no revisions"):
        Engine(tiny_folder, revision="main")
    hub.gated = True
    with pytest.raises(NotFound, match="ask for access"):
        find_folder(NAME)


def test_a_video_generator_comes_by_name_and_then_needs_no_network(hub, tmp_path):
    tiny = pytest.importorskip("tests.video_generation.tiny")
    folder = tiny.write_wan(tmp_path / "made")
    shutil.rmtree(folder / "transformer")
    tiny.transformer().save_pretrained(folder / "transformer", max_shard_size="30KB")
    (folder / "checkpoints").mkdir()
    tiny.write_generator(folder / "checkpoints" / "dmd.pt", tiny.transformer(seed=1))
    files = (path for path in folder.rglob("*") if path.is_file())
    hub.commits[OLD] = {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
    for _ in range(2):
        hub.asked.clear()
        with Engine(NAME, generator=f"{NAME}:checkpoints/dmd.pt", size="16x16") as engine:
            assert len(engine.session().send("a cat", chunks=1)) == 9
    assert not hub.asked


def test_another_kind_of_pipeline_is_refused_before_its_weights_come(hub):
    pytest.importorskip("diffusers")
    hub.commits[OLD] = {"model_index.json": b'{"_class_name": "FluxPipeline"}'}
    with pytest.raises(InvalidInput, match="FluxPipeline"):
        Engine(NAME)
    assert not any("safetensors" in path for path in hub.asked)
