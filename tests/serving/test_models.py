"""Versions, labels, config files and warm-up."""

import contextlib
import functools
import json
import os
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
import yaml
from bert_tf.serving.config_files import read_batching, read_metrics_path, read_models
from bert_tf.serving.models import Models, ModelVersions
from bert_tf.serving.settings import ServerSettings
from tensorflow_serving.apis.model_pb2 import ModelSpec
from tensorflow_serving.config.model_server_config_pb2 import ModelConfig

from bert_tf import InputError
from bert_tf.cli.flags import define_flags
from tests.resources import ROOT, Server, bert_tf_command, wait_until
from tests.serving.toys import model_config, save_multiplier, save_tf1, vector

DEPLOY = ROOT / "serving" / "deploy"
LABEL = 'version_labels {{ key: "stable" value: {} }}'.format


@pytest.fixture(scope="module")
def base_path(tmp_path_factory):
    """Version N multiplies by N."""
    folder = tmp_path_factory.mktemp("versions")
    for version in (1, 2, 3):
        save_multiplier(folder / str(version), version)
    return folder


def available(models):
    statuses = models.status(ModelSpec(name="m")).model_version_status
    return [status.version for status in statuses if status.state == status.AVAILABLE]


@pytest.mark.slow
def test_versions_labels_and_models_change_without_a_failed_request(base_path, tmp_path):
    live, config, log = tmp_path / "live", tmp_path / "models.config", tmp_path / "log"
    shutil.copytree(base_path / "1", live / "1")
    config.write_text(model_config(m=[live]))
    replies, stop = [], threading.Event()

    def ask():
        while not stop.wait(0.002):
            replies.append(server.predict(instances=[1.5]))

    def stable():
        return server.rest("/v1/models/m/labels/stable:predict", {"inputs": 1})[1].get("outputs")

    server = Server(log=log.open("w"), model_config_file=config, model_config_file_poll_wait_seconds=1)
    with server, ThreadPoolExecutor(1) as client:
        asking = client.submit(ask)
        try:
            shutil.copytree(base_path / "2", live / "2", ignore=shutil.ignore_patterns("variables.data*"))
            wait_until(lambda: server.states() == {2: "END", 1: "AVAILABLE"})
            assert server.rest("/v1/models/m/versions/2")[1]["model_version_status"][0]["status"]["error_message"]
            shutil.copytree(base_path / "2", live / "2", dirs_exist_ok=True)
            wait_until(lambda: server.states() == {2: "AVAILABLE", 1: "END"} and replies[-1] != replies[0])

            for text, complaint in (("model_config_list {", "not a text"), (model_config(m=[live, LABEL(1)]), "label")):
                config.write_text(text)
                wait_until(lambda complaint=complaint: complaint in log.read_text())
            both = "model_version_policy { specific { versions: [1, 2] } }"
            config.write_text(model_config(m=[live, both, LABEL(2)], other=[base_path]))
            wait_until(lambda: server.states("other") == {3: "AVAILABLE"})
            assert (server.states(), stable()) == ({2: "AVAILABLE", 1: "AVAILABLE"}, 2)
            config.write_text(model_config(m=[live, both, LABEL(1)]))
            wait_until(lambda: stable() == 1)
            assert server.rest("/v1/models/other:predict", {"inputs": 1})[0] == 404
        finally:
            stop.set()
        asking.result()
        assert {(code, *reply["predictions"]) for code, reply in replies} == {(200, 1.5), (200, 3.0)}
        assert server.raw("/monitoring/prometheus/metrics")[0] == 404


@pytest.mark.parametrize(
    ("policy", "expected"),
    [("", [3]), ("latest { num_versions: 2 }", [3, 2]), ("all {}", [3, 2, 1]), ("specific { versions: [1, 9] }", [1])],
)
def test_a_policy_chooses_the_versions(base_path, tmp_path, policy, expected):
    (file := tmp_path / "config").write_text(model_config(m=[base_path, f"model_version_policy {{ {policy} }}"]))
    assert available(Models(ServerSettings(model_config_file=str(file)))) == expected


def test_a_restart_passes_over_a_broken_version(base_path, tmp_path):
    shutil.copytree(base_path / "1", tmp_path / "1")
    (tmp_path / "2").mkdir()
    assert available(Models(ServerSettings(model_name="m", model_base_path=str(tmp_path)))) == [1]


def test_a_version_that_is_deleted_and_written_again_serves_as_it_was_until_the_new_files_load(base_path, tmp_path):
    def factor():
        with contextlib.suppress(InputError):
            model.refresh()
        assert model.statuses[1].state == model.statuses[1].AVAILABLE
        return model.loaded[1].run("serving_default", {"x": np.float32([1])})["y"]

    live = shutil.copytree(base_path / "1", tmp_path / "live" / "1")
    model = ModelVersions(ModelConfig(name="m", base_path=str(live.parent)), ServerSettings())
    assert factor() == 1
    first = model.loaded[1]
    assert factor() == 1 and model.loaded[1] is first
    shutil.rmtree(live.parent)
    assert factor() == 1
    shutil.copytree(base_path / "2", live, ignore=shutil.ignore_patterns("variables.data*"))
    assert factor() == 1
    shutil.copytree(base_path / "2", live, dirs_exist_ok=True)
    assert factor() == 2


@pytest.mark.parametrize("format", ["saved_model", "tflite"])
def test_a_version_goes_live_only_when_each_of_its_files_is_whole(trained, exported, tmp_path, format):
    whole = trained.export(tmp_path / "whole", format=format) if format == "tflite" else exported
    shutil.copytree(whole, tmp_path / "1")
    model = ModelVersions(ModelConfig(name="m", base_path=str(tmp_path)), ServerSettings(enable_model_warmup=False))
    model.refresh()
    files = [file for file in shutil.copytree(whole, tmp_path / "2").rglob("*") if file.is_file()]
    for file in (
        file for file in files if "warmup" not in file.name
    ):  # Users may replace it, and it changes no answer.
        content = file.read_bytes()
        for damage in (functools.partial(os.truncate, file, len(content) - 3), file.unlink):
            damage()
            model.refresh()
            assert list(model.loaded) == [1], file
        file.write_bytes(content)
    model.refresh()
    assert list(model.loaded) == [2]


def test_warm_up_runs_before_a_version_serves_and_a_failing_record_fails_the_load(tmp_path):
    def touch(path):
        with tf.control_dependencies([tf.io.write_file(path[0], tf.io.read_file(path[0]) + "+")]):
            return {"y": tf.identity(path)}

    marks, folder = tmp_path / "marks", tmp_path / "m" / "1"
    request = {"model_spec": {"signature_name": "touch"}, "inputs": {"path": tf.make_tensor_proto([str(marks)])}}
    save_multiplier(folder, 1, [{"predict_log": {"request": request}}], touch=(touch, [vector(tf.string)]))

    def load(**flags):
        return Models(ServerSettings(model_base_path=str(folder.parent), **flags))

    with pytest.raises(InputError, match="version 1 of default failed to load"):
        load()
    for flags, expected in (
        ({}, "+"),
        ({"num_request_iterations_for_warmup": 3}, "+++"),
        ({"enable_model_warmup": False}, ""),
    ):
        marks.write_text("")
        load(**flags)
        assert marks.read_text() == expected
    (folder / "assets.extra" / "tf_serving_warmup_requests").write_bytes(b"damaged" * 9)
    with pytest.raises(InputError, match="failed to load"):
        load()


def test_tags_choose_the_graph(tmp_path):
    save_tf1(tmp_path / "1", ["serve", "gpu"])
    settings = {"model_name": "m", "model_base_path": str(tmp_path)}
    assert available(Models(ServerSettings(**settings, saved_model_tags="serve,gpu"))) == [1]
    with pytest.raises(InputError, match="tags"):
        Models(ServerSettings(**settings))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no model_config_list"),
        ("model_config_list { config { nmae: 'm' } }", "1:30.*nmae"),
        ("model_config_list { config { name: 'm' base_path: '/m' } }", "model_platform"),
        (model_config(m=["/m", "logging_config {}"]), "logging_config"),
        (model_config(m=["/m", LABEL(1)]), "--allow_version_labels_for_unavailable_models"),
        (model_config(m=["/m"], n=["/n"]).replace('"n"', '"m"'), "a name of its own"),
        (model_config(m=["/no/such"]), "no such folder"),
    ],
)
def test_a_faulty_model_config_is_refused_with_the_cause(tmp_path, text, message):
    (file := tmp_path / "config").write_text(text)
    with pytest.raises(InputError, match=message):
        Models(ServerSettings(model_config_file=str(file)))


@pytest.mark.parametrize(
    "text",
    [
        "max_batch_size { value: 0 }",
        "allowed_batch_sizes: 4",
        "enable_large_batch_splitting { value: true }",
        "size: 4",
    ],
)
def test_faulty_batching_parameters_are_refused_by_name(tmp_path, text):
    (file := tmp_path / "config").write_text(text)
    with pytest.raises(InputError, match=re.match(r"\w+", text)[0]):
        read_batching(file)


def test_a_flag_that_is_not_supported_is_refused_by_name():
    done = bert_tf_command("serve", "--model_base_path=/m", "--ssl_config_file=ssl.config")
    assert done.returncode == 2 and "ssl_config_file" in done.stderr


@pytest.mark.parametrize("image", ["Dockerfile", "Dockerfile.gpu"])
def test_the_deployment_files_agree_with_each_other_and_with_the_servers_flags(image):
    dockerfile = (DEPLOY / image).read_text().replace("\\\n", "")
    _, *arguments = json.loads(dockerfile.partition("\nENTRYPOINT")[2])
    deployment, service = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
    [container] = deployment["spec"]["template"]["spec"]["containers"]
    values = define_flags("serve")
    values(["serve", *(word.replace("/config/", f"{DEPLOY}/") for word in arguments + container["args"])])
    settings = ServerSettings(**values.flag_values_dict())

    [model] = read_models(settings).values()
    assert read_batching(settings.batching_parameters_file).pad_variable_length_inputs
    annotations = deployment["spec"]["template"]["metadata"]["annotations"]
    assert read_metrics_path(settings.monitoring_config_file) == annotations["prometheus.io/path"]
    assert container["readinessProbe"]["httpGet"]["path"] == f"/v1/models/{model.name}/metadata"
    assert [port["port"] for port in service["spec"]["ports"]] == [settings.port, settings.rest_api_port]
    [volume] = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]["serving"]["volumes"]
    assert volume.endswith(f":{model.base_path}:ro")
