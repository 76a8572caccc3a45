"""Hub names, against a Hub of our own on loopback; and URLs."""

import hashlib
import http.server
import json
import re
import shutil
import threading

import huggingface_hub.constants
import pytest
import safetensors.torch
import torch

import bert_tf
from tests.checkpoints.published import TOKENS, edit_json, write_peer_model

DATE = "2024-01-01T00:00:00.000Z"


class Hub(http.server.BaseHTTPRequestHandler):
    """The folder `NAME/REVISION` under the server's `root` is that revision of the model `org/NAME`."""

    def do_GET(self):
        self.server.asked.append(self.path)
        name, action, revision, file = re.fullmatch(
            r"(?:/api/models)?/org/([^/]+)/(\w+)/?([^/?]*)/?([^?]*).*", self.path.replace("refs%2Fpr%2F", "pr")
        ).groups()
        if action == "discussions":
            listed = {"discussions": self.server.discussions, "count": len(self.server.discussions), "start": 0}
            return self.reply(200, {}, json.dumps(listed).encode())
        commits = {hashlib.sha1(bytes(each)).hexdigest(): each for each in (self.server.root / name).glob("*")}
        commit = next((key for key, folder in commits.items() if revision in (key, folder.name)), None)
        if not commit:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound" if commits else "RepoNotFound"})
        if action == "commits":  # Every revision is one commit after `main`.
            history = [commit, next(key for key, folder in commits.items() if folder.name == "main")]
            details = {"authors": [], "date": DATE, "title": "", "message": ""}
            return self.reply(200, {}, json.dumps([{"id": each, **details} for each in history]).encode())
        if action == "revision":
            return self.reply(200, {}, json.dumps({"id": f"org/{name}", "sha": commit}).encode())
        files = {str(each.relative_to(commits[commit])): each.read_bytes() for each in commits[commit].rglob("*.*")}
        tags = {path: hashlib.sha1(content).hexdigest() for path, content in files.items()}
        if action == "tree":
            listed = [{"type": "file", "path": path, "size": len(files[path]), "oid": tags[path]} for path in files]
            return self.reply(200, {}, json.dumps(listed).encode())
        if name == "gated" and file != "README.md":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        return self.reply(200, {"X-Repo-Commit": commit, "ETag": f'"{tags[file]}"'}, files[file])

    do_HEAD = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.asked = tmp_path / "hub", []
        url = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_ASSETS_CACHE": str(tmp_path / "assets"),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def write_classifier(folder, labels):
    return write_peer_model(folder, "ForSequenceClassification", id2label=dict(enumerate(labels)))


def test_a_revision_pins_a_version_also_under_an_adapter(hub, tmp_path):
    write_classifier(hub.root / "model" / "main", "xyz")
    write_peer_model(hub.root / "model" / "v1", "ForSequenceClassification", hidden_size=8, id2label={0: "a", 1: "b"})
    assert bert_tf.load("org/model").labels == ["x", "y", "z"]
    model = bert_tf.load("org/model@v1")
    model.encoder.add_adapters(2, 0)
    model.save_adapter(tmp_path / "adapter")
    assert model.labels == bert_tf.load(tmp_path / "adapter").labels == ["a", "b"]
    with pytest.raises(bert_tf.InputError, match='no branch, tag or commit "v2"'):
        bert_tf.load("org/model@v2")


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"model_type": "longformer"}, "longformer"),
        ("tokenizer_config.json", {"tokenizer_class": "BertJapaneseTokenizer"}, "BertJapaneseTokenizer"),
        ("modules.json", [{"type": "sentence_transformers.models.Dense", "path": "2_Dense"}], "Dense"),
    ],
)
def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(hub, file, changes, message):
    path = write_peer_model(hub.root / "model" / "main") / file
    edit_json(path, **changes) if path.exists() else path.write_text(json.dumps(changes))
    with pytest.raises(bert_tf.InputError, match=message):
        bert_tf.load("org/model")
    assert any(file in path for path in hub.asked)
    assert not any("safetensors" in path for path in hub.asked)


@pytest.mark.parametrize("author", ["SFconvertbot", "stranger"])
def test_a_pickle_gives_way_only_to_the_hubs_own_conversion(hub, author, monkeypatch):
    main = write_classifier(hub.root / "model" / "main", "ab")
    shutil.copytree(main, hub.root / "model" / "pr1")
    torch.save(safetensors.torch.load_file(main / "model.safetensors"), main / "pytorch_model.bin")
    (main / "model.safetensors").unlink()
    title = "Adding `safetensors` variant of this model"
    proposal = {"title": title, "num": 1, "author": {"name": author}, "status": "open", "isPullRequest": True}
    hub.discussions = [proposal | {"createdAt": DATE, "repo": {"name": "org/model", "type": "model"}}]
    assert bert_tf.load("org/model").labels == ["a", "b"]
    fetched = {path.rpartition("/")[2] for path in hub.asked} & {"model.safetensors", "pytorch_model.bin"}
    assert fetched == {"model.safetensors" if author == "SFconvertbot" else "pytorch_model.bin"}
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert bert_tf.load("org/model").labels == ["a", "b"]


def test_a_gated_model_needs_a_token_and_an_unknown_one_does_not_exist(hub):
    write_peer_model(hub.root / "gated" / "main")
    with pytest.raises(bert_tf.InputError, match=r"gated model, so it needs a token.*HF_TOKEN"):
        bert_tf.load("org/gated")
    with pytest.raises(bert_tf.InputError, match="no such model"):
        bert_tf.load("org/unknown")


def test_a_mistyped_folder_is_not_asked_of_the_hub(hub, tmp_path):
    (tmp_path / "runs" / "support").mkdir(parents=True)
    with pytest.raises(bert_tf.InputError, match="runs/suport: no such folder; did you mean runs/support"):
        bert_tf.load("runs/suport")
    assert not hub.asked


def test_a_folder_named_like_an_organization_hides_only_models_that_were_never_downloaded(hub, tmp_path):
    write_classifier(hub.root / "model" / "main", "ab")
    (tmp_path / "org").mkdir()
    with pytest.raises(bert_tf.InputError, match="give org/model@main"):
        bert_tf.load("org/model")
    assert bert_tf.load("org/model@main").labels == bert_tf.load("org/model").labels == ["a", "b"]


def test_offline_a_cache_that_lacks_the_card_is_still_read(hub, monkeypatch, caplog):
    (write_classifier(hub.root / "model" / "main", "ab") / "README.md").write_text("A card")
    huggingface_hub.snapshot_download("org/model", ignore_patterns=["README.md"])
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert bert_tf.load("org/model").labels == ["a", "b"]
    assert "README.md" in caplog.text


def test_models_and_vocabularies_load_from_a_url(tmp_path):
    url = f"ram://{tmp_path.name}"
    model = bert_tf.load(write_classifier(tmp_path, "ab"))
    model.save_pretrained(f"{url}/model")
    model.tokenizer.save_pretrained(f"{url}/words.txt")
    loaded = bert_tf.load(f"{url}/model")
    assert loaded.encoder.origin == f"{url}/model"
    assert (loaded.predict(["red"])["probabilities"] == model.predict(["red"])["probabilities"]).all()
    for name in ("model", "words.txt"):
        assert bert_tf.Tokenizer.from_pretrained(f"{url}/{name}").vocabulary == tuple(TOKENS)
    with pytest.raises(bert_tf.InputError, match="no such folder"):
        bert_tf.load(f"{url}/other")
