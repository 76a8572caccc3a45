import atexit
import functools
import gc
import importlib
import json
import os
import shutil
from unittest import mock

import hypothesis
import pytest

import bert_tf
from bert_tf import hub
from bert_tf.cli.main import run_command
from bert_tf.pretraining.prepared import PreparedCorpus
from bert_tf.readers.layouts import read_examples
from bert_tf.readers.sources import Source
from tests.resources import SAMPLE, TINY, new_model

# A test's compiled step runs a few times, so optimizing its machine code only costs time.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

# Tests of strategies need several devices, which can only be asked for before TensorFlow starts.
tf = importlib.import_module("tensorflow")
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 4
)

# Grappler, and a Python stack for each op, are a third of a short run. Commands in a process of their own have both.
tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
tf_stack = importlib.import_module("tensorflow.python.util.tf_stack")
tf_stack.extract_stack = functools.cache(tf_stack.extract_stack)

atexit.register(gc.unfreeze)  # Or libraries report what `_frozen_heap` holds as leaks.

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if (mark := item.get_closest_marker("slow_except")) and not any(word in item.callspec.id for word in mark.args):
            item.add_marker(pytest.mark.slow)
    # The longest files start first and the shortest last, so that both processes end together.
    first = ("test_manual.py", "test_every_task.py")
    items.sort(
        key=lambda item: (item.path.name not in first, item.path.parent.name in ("readers", "schema", "serving"))
    )


@pytest.fixture(scope="module", autouse=True)
def _frozen_heap():
    """TensorFlow never frees a traced graph, and each collection would walk through all those of earlier files."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _without_repeated_work():
    """Commands in a process of their own still do both."""
    from bert_tf.export import checks

    from bert_tf.runtime import saved_model

    download, config = hub._download, saved_model.session_config
    remembered = functools.cache(lambda name, patterns: download(name, list(patterns)))

    def once(name, patterns):
        """The models of `org` are those of a test's own Hub."""
        return download(name, patterns) if name.startswith("org/") else remembered(name, tuple(patterns))

    def unoptimized(*arguments):
        found = config(*arguments)
        found.graph_options.rewrite_options.disable_meta_optimizer = True
        return found

    def checked(folder, fuse):
        """Grappler is half of an export's time. Tests that load the export run it then."""
        with mock.patch.object(saved_model, "session_config", unoptimized):
            return saved_model.GraphModel(folder, fuse=fuse)

    with mock.patch.object(hub, "_download", once), mock.patch.object(checks, "GraphModel", checked):
        yield


@pytest.fixture(scope="module")
def page():
    """A tab of a phone's width, in the system's Chromium. Playwright turns its background networking off."""
    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program) as browser:
        yield browser.new_page(viewport={"width": 360, "height": 700})


@pytest.fixture(scope="session")
def sample():
    """The demo's texts and labels, sorted by label."""
    examples = sorted(read_examples("classify", Source(SAMPLE)), key=lambda example: example.label)
    return [example.texts[0] for example in examples], [example.label for example in examples]


@pytest.fixture(scope="session")
def trained(sample):
    """BERT-Tiny, fine-tuned on the sample. Tests do not change it."""
    import keras

    keras.utils.set_random_seed(0)
    model = bert_tf.TextClassifier.from_pretrained(TINY, labels=sorted(set(sample[1])))
    model.fit(*sample, epochs=15, learning_rate=1e-3, calibrate=False, verbose=0)
    return model


@pytest.fixture(scope="session")
def trained_folder(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "support"
    trained.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def exported(trained, tmp_path_factory):
    """Version 1 of the trained model's export, moved away from where it was written."""
    base_path = trained.export(tmp_path_factory.mktemp("written") / "support").parent
    return base_path.rename(tmp_path_factory.mktemp("moved") / "support") / "1"


@pytest.fixture(scope="session")
def tiny_tokenizer():
    return bert_tf.Tokenizer.from_pretrained(TINY)


@pytest.fixture
def small(tiny_tokenizer):
    """Makes an untrained model of any task, with one narrow block, the same each time."""
    import keras

    def make(model_type, layers_deep=1, dropout=0.1, **settings):
        keras.utils.set_random_seed(1)
        sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32, "initializer_range": 0.2}
        config = bert_tf.BertConfig(
            num_hidden_layers=layers_deep, hidden_dropout_prob=dropout, attention_probs_dropout_prob=dropout, **sizes
        )
        encoder = bert_tf.BertEncoder(config, pooler=bool(model_type.uses_pooler))
        return new_model(model_type, encoder, tiny_tokenizer, **settings)

    return make


@pytest.fixture(scope="session")
def corpus_file(sample, tmp_path_factory):
    """The demo's texts as 12 documents."""
    file = tmp_path_factory.mktemp("corpus") / "corpus.txt"
    file.write_text("\n\n".join("\n".join(sample[0][start : start + 10]) for start in range(0, 120, 10)))
    return file


@pytest.fixture(scope="session")
def corpus(corpus_file):
    """Prepared, with a vocabulary of its own."""
    bert_tf.prepare(corpus_file, folder := corpus_file.parent / "prepared", bert_tf.learn_vocabulary(corpus_file, 300))
    return PreparedCorpus(folder)


@pytest.fixture(scope="session")
def size_file(tmp_path_factory):
    file = tmp_path_factory.mktemp("sizes") / "speck.toml"
    file.write_text("hidden_size = 16\nnum_hidden_layers = 1\nnum_attention_heads = 2\nintermediate_size = 32\n")
    return file


@pytest.fixture
def pretrainer(corpus):
    """Makes a Pretrainer with one narrow block for that corpus, the same each time."""
    import keras

    def make(dropout=0.0, layers_deep=1, **changes):
        keras.utils.set_random_seed(1)
        settings = {"max_steps": 3, "batch_size": 8, "max_length": 32, "learning_rate": 1e-2, "precision": "float32"}
        recipe = bert_tf.PretrainingRecipe(**settings | {"seed": 0} | changes)
        config = bert_tf.BertConfig(
            len(corpus.tokenizer.vocabulary), 16, layers_deep, 2, 32, "gelu", dropout, dropout,
            initializer_range=0.2, is_decoder=recipe.objective == "left_to_right",
        )  # fmt: skip
        return bert_tf.Pretrainer(bert_tf.BertEncoder(config), corpus.tokenizer, recipe)

    return make


@pytest.fixture
def command(capfd, caplog, tmp_path, monkeypatch):
    """Runs a command line in an empty folder, and returns its JSON lines. This process has TensorFlow loaded."""
    monkeypatch.chdir(tmp_path)
    caplog.set_level("INFO", "bert_tf")

    def run(line):
        name, *arguments = line.split()
        caplog.clear()
        run_command(name, arguments)
        output, errors = capfd.readouterr()
        run.stderr = "\n".join([*caplog.messages, errors])
        return [json.loads(line) for line in output.splitlines()]

    return run
