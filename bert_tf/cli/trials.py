"""Commands that train several models and keep one: `finetune --seeds` and `distill --max_loss`."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from bert_tf import storage
from bert_tf.errors import log
from bert_tf.schema.metrics import goodness
from bert_tf.settings import Settings, read_json, write_json

if TYPE_CHECKING:
    import tensorflow as tf

    from bert_tf.modeling.config import BertConfig
    from bert_tf.tasks.model import TaskModel

_RESULT = "result.json"

# From what is tried, and a folder for checkpoints, to the model and its summary.
type Train[Tried] = Callable[[Tried, str], tuple[TaskModel, Settings]]


class Trials:
    """One that has ended leaves its result under `checkpoints`, so the same command goes on with the next."""

    def __init__(self, checkpoints: str, run: Settings, strategy: "tf.distribute.Strategy") -> None:
        """`run` is all that the results depend on."""
        self._checkpoints, self._run, self._strategy = checkpoints, run, strategy

    def result(self, name: str, train: "Callable[[str], tuple[TaskModel, Settings]]") -> tuple[Settings, float]:
        """Its summary, and the seconds that it took. All workers read the chief's."""
        from bert_tf.training.resume import Checkpoints
        from bert_tf.training.strategies import chief_first, is_chief

        folder, start = storage.join(self._checkpoints, name), time.monotonic()
        if storage.exists(storage.join(folder, _RESULT)):
            log.info("%s has already ended.", name.replace("-", " ").capitalize())
        else:
            model, summary = train(storage.join(folder, "steps"))
            with chief_first(self._strategy):
                if is_chief(self._strategy):
                    model.save_pretrained(self.model_folder(name))
                    with storage.published(folder, last=_RESULT) as local:
                        result = {"run": self._run, "summary": summary, "seconds": time.monotonic() - start}
                        write_json(local / _RESULT, result)
                    storage.remove(storage.join(folder, "steps"))
        with storage.fetched(folder, [_RESULT]) as local:
            stored = read_json(local / _RESULT)
        Checkpoints(self._checkpoints, 1, self._run).check_settings(stored["run"])
        return stored["summary"], stored.get("seconds", 0)

    def model_folder(self, name: str) -> str:
        return storage.join(self._checkpoints, name, "model")

    def discard(self, names: list[str]) -> None:
        """Their models, which will not be kept."""
        from bert_tf.training.strategies import is_chief

        for name in names if is_chief(self._strategy) else ():
            storage.remove(self.model_folder(name))


def best_of_seeds(train: Train[int], seeds: range, metric: str, trials: Trials) -> tuple[str, Settings]:
    """The paper's random restarts. Returns the folder of the best model, and its summary with the spread of all."""
    results = dict[int, Settings]()
    for seed in seeds:
        log.info("Seed %d, which is run %d of %d.", seed, seeds.index(seed) + 1, len(seeds))
        results[seed], _ = trials.result(f"seed-{seed}", functools.partial(train, seed))
        best = max(results, key=lambda seed: goodness(metric, results[seed][metric]))
        trials.discard([f"seed-{other}" for other in results if other != best])

    scores = [results[seed][metric] for seed in seeds]
    mean, deviation = statistics.mean(scores), statistics.stdev(scores)
    log.info("%s: mean %.4f, standard deviation %.4f. Keeping seed %d.", metric, mean, deviation, best)
    spread = {"metric": metric, "scores": scores, "mean": mean, "deviation": deviation}
    return trials.model_folder(f"seed-{best}"), results[best] | {"seed": best, "seeds": spread}


class Size(NamedTuple):
    blocks: int
    units: int

    @property
    def name(self) -> str:
        return f"size-{self.blocks}x{self.units}"


def smallest_student(
    train: Train[Size], whole: "BertConfig", metric: str, least: float, minutes: float, trials: Trials
) -> tuple[Size, dict[Size, Settings]]:
    """Bisects the sizes, in the order of their arithmetic, for the first whose `metric` is at least `least`.

    Returns that, or the best if none was; and the summaries of all that were tried.
    """

    def work(size: Size) -> int:
        return size.blocks * (2 * whole.hidden_size + size.units)

    widths = {whole.intermediate_size, max(whole.intermediate_size // 2, 1)}
    left = sorted((Size(blocks + 1, units) for blocks in range(whole.num_hidden_layers) for units in widths), key=work)
    results, spent = dict[Size, Settings](), 0.0
    while left:
        size = left[middle := (len(left) - 1) // 2]
        if results and spent * (1 + work(size) / sum(map(work, results))) > 60 * minutes:
            log.warning("The search stops, as another student would take it past max_minutes (%g).", minutes)
            break
        log.info("Trying blocks=%d, units=%d.", *size)
        results[size], seconds = trials.result(size.name, functools.partial(train, size))
        spent, score = spent + seconds, results[size][metric]
        log.info("Its %s is %.4f, where %.4f is needed.", metric, score, least)
        left = left[:middle] if score >= least else left[middle + 1 :]
    good = [size for size in results if results[size][metric] >= least]
    return min(good, key=work) if good else max(results, key=lambda size: results[size][metric]), results
