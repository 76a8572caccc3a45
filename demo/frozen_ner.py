"""The paper's feature-based NER (section 5.3): your own Keras layers over fixed BERT features.

python demo/frozen_ner.py --train eng.train --dev eng.testa
"""

import json

import numpy as np
from absl import app, flags

import bert_tf
from bert_tf.cli.main import start_tensorflow
from bert_tf.readers.entities import find_entities
from bert_tf.readers.layouts import read_examples
from bert_tf.readers.sources import Source

_TRAIN = flags.DEFINE_string("train", None, "A CoNLL file to train on.", required=True)
_DEV = flags.DEFINE_string("dev", None, "A CoNLL file to score.", required=True)
_MODEL = flags.DEFINE_string("model", "google-bert/bert-base-cased", "A Hub name or a model folder.")
_LAYERS = flags.DEFINE_string("layers", "concat_last_four", "The hidden states to use.")
_EPOCHS = flags.DEFINE_integer("epochs", 3, "Passes over the training file.")
BATCH_SIZE = 32


def main(_: list[str]) -> None:
    start_tensorflow()
    import keras

    keras.utils.set_random_seed(0)
    extractor = bert_tf.FeatureExtractor.from_pretrained(_MODEL.value, layers=_LAYERS.value)
    train, dev = (
        sorted(read_examples("tag", Source(flag.value)), key=lambda row: len(row.texts)) for flag in (_TRAIN, _DEV)
    )
    labels = sorted({tag for row in train + dev for tag in row.label})

    def batches(rows: list) -> list[tuple[np.ndarray, np.ndarray]]:
        """Computed once, which is the point of the approach. Features are zero past a sentence's end."""
        made = []
        for start in range(0, len(rows), BATCH_SIZE):
            part = rows[start : start + BATCH_SIZE]
            features = extractor.predict([row.texts for row in part])["features"].astype(np.float16)
            tags = keras.utils.pad_sequences([list(map(labels.index, row.label)) for row in part], padding="post")
            made.append((features, tags))
        return made

    tagger = keras.Sequential(
        [
            keras.Input((None, extractor.size)),
            keras.layers.Masking(),
            keras.layers.Dropout(0.2),
            keras.layers.Bidirectional(keras.layers.LSTM(128, return_sequences=True)),
            keras.layers.Dense(len(labels), activation="softmax"),
        ]
    )
    training, steps = batches(train), -(-len(train) // BATCH_SIZE)
    rate = keras.optimizers.schedules.CosineDecay(1e-3, steps * _EPOCHS.value)
    tagger.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy", jit_compile=False)
    order = np.concatenate([np.random.permutation(steps) for _ in range(_EPOCHS.value)])
    tagger.fit((training[index] for index in order), steps_per_epoch=len(order), shuffle=False, verbose=0)

    guesses = [row for features, _ in batches(dev) for row in tagger.predict_on_batch(features).argmax(axis=-1)]
    hits = total = 0
    for row, guess in zip(dev, guesses, strict=True):
        true, found = set(find_entities(row.label)), set(find_entities([labels[at] for at in guess[: len(row.label)]]))
        hits, total = hits + len(true & found), total + len(true) + len(found)
    print(json.dumps({"f1": 2 * hits / total, "examples": len(dev)}))


if __name__ == "__main__":
    app.run(main)
