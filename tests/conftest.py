import hypothesis
import pytest

import bert_tf
from bert_tf.data.examples import read_examples
from bert_tf.data.sources import Source
from tests.resources import SAMPLE, TINY

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def sample():
    """The demo's texts and labels, sorted by label."""
    examples = sorted(read_examples(Source(SAMPLE)), key=lambda example: example.label)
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


@pytest.fixture(scope="session")
def tiny_tokenizer():
    return bert_tf.Tokenizer.from_pretrained(TINY)


@pytest.fixture
def small(tiny_tokenizer):
    """Makes an untrained model of any task, with one narrow block, the same each time."""
    import keras

    def make(model_type, layers_deep=1, **settings):
        keras.utils.set_random_seed(1)
        sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32, "initializer_range": 0.2}
        config = bert_tf.BertConfig(num_hidden_layers=layers_deep, **sizes)
        return model_type(bert_tf.BertEncoder(config, pooler=bool(model_type.uses_pooler)), tiny_tokenizer, **settings)

    return make
