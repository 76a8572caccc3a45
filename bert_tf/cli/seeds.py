"""`finetune --seeds N`: the paper's random restarts. The run that is best on the dev file is kept."""

import hashlib
import statistics
from collections.abc import Callable
from typing import TYPE_CHECKING

from bert_tf import storage
from bert_tf.errors import InputError, log
from bert_tf.schema.metrics import goodness
from bert_tf.settings import Settings, read_json, write_json

if TYPE_CHECKING:
    from bert_tf.tasks.model import TaskModel

_RESULT = "result.json"

Train = Callable[[int, str], "tuple[TaskModel, Settings]"]  # From a seed and a folder for checkpoints to its summary.


def best_of_seeds(
    train: Train, seeds: range, metric: Callable[[Settings], str], checkpoints: str, run: object
) -> tuple[str, Settings]:
    """Returns the folder of the best model, and its summary with the spread of all.

    A seed that has ended leaves its result under `checkpoints`, so the same command goes on with the next. `run` is
    all that the results depend on.
    """
    from bert_tf.training.strategies import chief_first, is_chief

    digest, results = hashlib.sha256(repr(run).encode()).hexdigest(), dict[int, Settings]()

    def best() -> int:
        return max(results, key=lambda seed: goodness(name := metric(results[seed]), results[seed][name]))

    for seed in seeds:
        folder = storage.join(checkpoints, f"seed-{seed}")
        if storage.exists(storage.join(folder, _RESULT)):
            with storage.fetched(folder, [_RESULT]) as local:
                stored = read_json(local / _RESULT)
            if stored["run"] != digest:
                raise InputError(
                    f"{checkpoints} holds a run with other settings or data. Give the same ones to resume it, or"
                    " another folder to start again"
                )
            results[seed] = stored["summary"]
            continue
        log.info("Seed %d, which is run %d of %d.", seed, seeds.index(seed) + 1, len(seeds))
        model, results[seed] = train(seed, storage.join(folder, "steps"))
        with chief_first(model.strategy):
            if is_chief(model.strategy):
                if best() == seed:
                    model.save_pretrained(storage.join(folder, "model"))
                with storage.published(folder, last=_RESULT) as local:
                    write_json(local / _RESULT, {"run": digest, "summary": results[seed]})
                storage.remove(storage.join(folder, "steps"))
                for other in set(results) - {best()}:
                    storage.remove(storage.join(checkpoints, f"seed-{other}", "model"))
        del model

    name = metric(results[best()])
    scores = [results[seed][name] for seed in seeds]
    spread = {"metric": name, "scores": scores, "mean": statistics.mean(scores), "deviation": statistics.stdev(scores)}
    log.info(
        "%s: mean %.4f, standard deviation %.4f. Keeping seed %d.", name, spread["mean"], spread["deviation"], best()
    )
    return storage.join(checkpoints, f"seed-{best()}", "model"), results[best()] | {"seed": best(), "seeds": spread}
