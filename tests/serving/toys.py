"""Small SavedModels that have nothing to do with BERT."""

import tensorflow as tf
from tensorflow_serving.apis import prediction_log_pb2

REST_TYPES = ["float32", "float64", "int8", "int16", "int32", "int64", "uint8", "uint32", "uint64", "bool", "string"]


def vector(dtype):
    return tf.TensorSpec([None], dtype)


def save_multiplier(folder, factor, warmup=(), **others):
    """`others` are further signatures: a function and its input types. `warmup` has `PredictionLog` fields."""
    root = tf.Module()
    root.factor = tf.Variable(float(factor))
    functions = {"serving_default": (lambda x: {"y": x * root.factor}, [vector(tf.float32)]), **others}
    tf.saved_model.save(root, folder, {name: tf.function(*pair, autograph=False) for name, pair in functions.items()})
    if warmup:
        (folder / "assets.extra").mkdir()
        with tf.io.TFRecordWriter(str(folder / "assets.extra" / "tf_serving_warmup_requests")) as writer:
            for fields in warmup:
                writer.write(prediction_log_pb2.PredictionLog(**fields).SerializeToString())
    return folder


def save_assortment(folder, factor):
    """A signature for each corner of the protocol."""

    def classify(inputs):
        features = {"n": tf.io.FixedLenFeature([], tf.int64), "word": tf.io.FixedLenFeature([], tf.string, "none")}
        parsed = tf.io.parse_example(inputs, features)
        n = tf.cast(parsed["n"], tf.float32)
        return {"classes": tf.stack([parsed["word"], parsed["word"] + "!"], 1), "scores": tf.stack([n, -n], 1)}

    def regress(inputs):
        return {"outputs": tf.io.parse_example(inputs, {"x": tf.io.FixedLenFeature([1], tf.float32)})["x"] * 2}

    def complain(x):
        with tf.control_dependencies([tf.Assert(tf.size(x) < 0, ["long " * 1000])]):
            return {"y": tf.identity(x)}

    floats, strings = vector(tf.float32), vector(tf.string)
    return save_multiplier(
        folder,
        factor,
        pair=(lambda a, b: {"sum": a + b, "product": a * b}, [floats, floats]),
        totals=(lambda a, b: {"total": tf.reduce_sum(a), "same": b}, [floats, floats]),
        wrap=(lambda x: {"x_bytes": x, "size": tf.strings.length(x)}, [strings]),
        to_half=(lambda x: {"y": tf.cast(x, tf.float16)}, [floats]),
        classify=(classify, [strings]),
        scores=(lambda inputs: {"scores": classify(inputs)["scores"]}, [strings]),
        regress=(regress, [strings]),
        complain=(complain, [floats]),
        **{name: (lambda x: {"y": tf.identity(x)}, [vector(name)]) for name in [*REST_TYPES, "float16"]},
    )


def save_tf1(folder, tags=("serve",)):
    """With a variable, a table that its init op fills, an optional input and TF1's method names."""
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        word, examples = v1.placeholder(tf.string, [None]), v1.placeholder(tf.string, [None])
        offset = v1.placeholder(tf.float32, [])
        table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["one", "two"], [1.0, 2.0]), 0.0)
        factor = v1.Variable(10.0, use_resource=False)
        predict = v1.saved_model.predict_signature_def(
            {"word": word, "offset": offset}, {"y": table.lookup(word) * factor + offset}
        )
        predict.defaults["offset"].CopyFrom(tf.make_tensor_proto(0.5))
        x = tf.io.parse_example(examples, {"x": tf.io.FixedLenFeature([], tf.float32)})["x"]
        signatures = {
            "serving_default": predict,
            "regress": v1.saved_model.regression_signature_def(examples, x * factor),
        }
        session.run(v1.global_variables_initializer())
        builder = v1.saved_model.Builder(str(folder))
        builder.add_meta_graph_and_variables(session, list(tags), signatures, main_op=v1.tables_initializer())
        builder.save()
    return folder


def model_config(**models):
    """Each model is its base path, and any further fields as text."""
    entries = [
        f'config {{ name: "{name}" base_path: "{path}" model_platform: "tensorflow" {" ".join(rest)} }}'
        for name, (path, *rest) in models.items()
    ]
    return f"model_config_list {{ {' '.join(entries)} }}"
