import hypothesis
import pytest

import bert_tf
from bert_tf.data.examples import read_examples
from tests.resources import SAMPLE, TINY

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def sample():
    """The demo's texts and labels, sorted by label."""
    examples = sorted(read_examples(SAMPLE), key=lambda example: example.label)
    return [example.texts[0] for example in examples], [example.label for example in examples]


@pytest.fixture(scope="session")
def trained(sample):
    """BERT-Tiny, fine-tuned on the sample. Tests do not change it."""
    import keras

    keras.utils.set_random_seed(0)
    model = bert_tf.TextClassifier.from_pretrained(TINY, labels=sorted(set(sample[1])))
    model.fit(*sample, epochs=15, learning_rate=1e-3, verbose=0)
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
