"""`finetune --seeds N`: the paper's random restarts. The run that is best on the dev file is kept."""

import statistics
from collections.abc import Callable
from typing import TYPE_CHECKING

from bert_tf import storage
from bert_tf.errors import log
from bert_tf.schema.metrics import goodness
from bert_tf.settings import Settings, read_json, write_json

if TYPE_CHECKING:
    from bert_tf.tasks.model import TaskModel

_RESULT = "result.json"

Train = Callable[[int, str], "tuple[TaskModel, Settings]"]  # From a seed and a folder for checkpoints to its summary.


def best_of_seeds(train: Train, seeds: range, metric: str, checkpoints: str, run: Settings) -> tuple[str, Settings]:
    """Returns the folder of the best model, and its summary with the spread of all.

    A seed that has ended leaves its result under `checkpoints`, so the same command goes on with the next. `run` is
    all that the results depend on.
    """
    from bert_tf.training.resume import Checkpoints
    from bert_tf.training.strategies import chief_first, is_chief

    results = dict[int, Settings]()

    def best() -> int:
        return max(results, key=lambda seed: goodness(metric, results[seed][metric]))

    for seed in seeds:
        folder = storage.join(checkpoints, f"seed-{seed}")
        if storage.exists(storage.join(folder, _RESULT)):
            with storage.fetched(folder, [_RESULT]) as local:
                stored = read_json(local / _RESULT)
            Checkpoints(checkpoints, 1, run).check_settings(stored["run"])
            results[seed] = stored["summary"]
            log.info("Seed %d has already ended, with %s %.4f.", seed, metric, results[seed][metric])
            continue
        log.info("Seed %d, which is run %d of %d.", seed, seeds.index(seed) + 1, len(seeds))
        model, results[seed] = train(seed, storage.join(folder, "steps"))
        with chief_first(model.strategy):
            if is_chief(model.strategy):
                if best() == seed:
                    model.save_pretrained(storage.join(folder, "model"))
                with storage.published(folder, last=_RESULT) as local:
                    write_json(local / _RESULT, {"run": run, "summary": results[seed]})
                storage.remove(storage.join(folder, "steps"))
                for other in set(results) - {best()}:
                    storage.remove(storage.join(checkpoints, f"seed-{other}", "model"))
        del model

    scores = [results[seed][metric] for seed in seeds]
    spread = {
        "metric": metric,
        "scores": scores,
        "mean": statistics.mean(scores),
        "deviation": statistics.stdev(scores),
    }
    log.info(
        "%s: mean %.4f, standard deviation %.4f. Keeping seed %d.", metric, spread["mean"], spread["deviation"], best()
    )
    return storage.join(checkpoints, f"seed-{best()}", "model"), results[best()] | {"seed": best(), "seeds": spread}
