"""Where a run trains, and in what precision. Nothing looks for a cluster or a TPU unless the caller names one."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator

import keras
import tensorflow as tf

from bert_tf.devices import default_device, describe, exact_float32
from bert_tf.errors import InputError, listing
from bert_tf.hardware import BFLOAT16_FEATURES, cpu_has
from bert_tf.internals import is_default_device_remote
from bert_tf.modeling.layers import set_policy
from bert_tf.training.recipe import STRATEGIES


def create_strategy(name: str = "one_device", tpu: str | None = None) -> tf.distribute.Strategy:
    """Call it before any other use of TensorFlow, and make the model under the strategy's `scope()`."""
    if name not in STRATEGIES:
        raise InputError(f'strategy "{name}" is not one of: {listing(STRATEGIES)}')
    if (name == "tpu") != bool(tpu):
        raise InputError('--strategy tpu and --tpu go together; on a TPU VM the TPU is named "local"')
    if name == "tpu":
        return _tpu_strategy(str(tpu))
    if name == "multi_worker":
        return _multi_worker_strategy()
    if name == "mirrored":
        devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
        return tf.distribute.MirroredStrategy([device.name for device in devices])
    return tf.distribute.get_strategy()


def is_chief(strategy: tf.distribute.Strategy) -> bool:
    """Only the chief writes files."""
    return not _has_workers(strategy) or strategy.extended.should_checkpoint


def is_tpu(strategy: tf.distribute.Strategy) -> bool:
    return isinstance(strategy, tf.distribute.TPUStrategy)


def is_alone(strategy: tf.distribute.Strategy) -> bool:
    """Whether the step runs on one device, as it would without a strategy."""
    return strategy.num_replicas_in_sync == 1 and not is_tpu(strategy)


def describe_devices(strategy: tf.distribute.Strategy) -> str:
    is_named = isinstance(strategy, tf.distribute.OneDeviceStrategy) or not is_alone(strategy)
    kind = _first_device(strategy).device_type if is_named else default_device()
    return describe(kind, strategy.num_replicas_in_sync)


def on_this_host[**Arguments, Result](method: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Connecting to a cluster makes a worker the default device. It has neither our Python nor our temporary files."""

    @functools.wraps(method)
    def local(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        with tf.device(None) if is_default_device_remote() else contextlib.nullcontext():
            return method(*arguments, **options)

    return local


@contextlib.contextmanager
def running_step(strategy: tf.distribute.Strategy) -> Iterator[None]:
    """Where the replicas are on other machines, the first of those deals the batch out and runs the loop of steps."""
    host = None if is_alone(strategy) or _has_workers(strategy) else _first_device(strategy)
    is_remote = host is not None and host.job not in (None, "localhost")
    place = tf.device(host.replace(device_type="CPU", device_index=0).to_string()) if host and is_remote else None
    with strategy.scope(), exact_float32(), place or contextlib.nullcontext():
        yield


def _first_device(strategy: tf.distribute.Strategy) -> tf.DeviceSpec:
    return tf.DeviceSpec.from_string(strategy.extended.worker_devices[0])


def from_all_workers(strategy: tf.distribute.Strategy, value: int) -> set[int]:
    """Every worker must call this at the same point, and waits there for the others."""
    if not _has_workers(strategy):
        return {value}
    values = strategy.experimental_distribute_values_from_function(lambda _: tf.constant([value], tf.int64))
    return set(strategy.gather(values, axis=0).numpy().tolist())


@contextlib.contextmanager
def chief_first(strategy: tf.distribute.Strategy) -> Iterator[None]:
    """The other workers enter once the chief has left."""
    if not is_chief(strategy):
        from_all_workers(strategy, 0)
    yield
    if is_chief(strategy):
        from_all_workers(strategy, 0)


def _has_workers(strategy: tf.distribute.Strategy) -> bool:
    return isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)


def _multi_worker_strategy() -> tf.distribute.Strategy:
    if not os.environ.get("TF_CONFIG"):
        raise InputError("--strategy multi_worker needs TF_CONFIG, which lists the workers and says which this one is")
    try:
        return tf.distribute.MultiWorkerMirroredStrategy(tf.distribute.cluster_resolver.TFConfigClusterResolver())
    except (ValueError, KeyError, TypeError, AttributeError, tf.errors.OpError) as error:
        raise InputError(f"the workers of TF_CONFIG could not be joined: {error}") from error


def _tpu_strategy(tpu: str) -> tf.distribute.Strategy:
    try:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu)
        # Tokenizing, predicting and saving stay on this machine.
        tf.config.experimental_connect_to_cluster(resolver, make_master_device_default=False)
        tf.tpu.experimental.initialize_tpu_system(resolver)
        return tf.distribute.TPUStrategy(resolver)
    except (ValueError, RuntimeError, ImportError, tf.errors.OpError) as error:
        raise InputError(f'the TPU "{tpu}" could not be started: {error}') from error


def training_policy(precision: str, strategy: tf.distribute.Strategy | None = None) -> str:
    """Return the Keras dtype policy for a recipe's `precision`."""
    if precision == "auto":
        precision = "bfloat16" if is_tpu(strategy) or has_fast_bfloat16() else "float32"
    return precision if precision == "float32" else f"mixed_{precision}"


def has_fast_bfloat16() -> bool:
    """Without these instructions bfloat16 is emulated, and slower than float32."""
    if gpus := tf.config.get_visible_devices("GPU"):
        details = [tf.config.experimental.get_device_details(gpu) for gpu in gpus]
        return all(gpu.get("compute_capability", (0, 0)) >= (8, 0) for gpu in details)
    return cpu_has(BFLOAT16_FEATURES)


@contextlib.contextmanager
def computing_in(model: keras.Layer, policy: str) -> Iterator[None]:
    """Switch a float32 model's dtype policy while a step is traced. Variables stay float32."""
    set_policy(model, policy)
    try:
        yield
    finally:
        set_policy(model, "float32")
