"""OpenAI's embeddings API, and Text Embeddings Inference's `/embed` and `/rerank`, over an export's own signatures."""

import base64
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from scipy import special
from tensorflow_serving.apis import model_pb2

from bert_tf.errors import listing
from bert_tf.schema.embed import Embedding
from bert_tf.schema.inputs import Arrays
from bert_tf.schema.regress import Regression
from bert_tf.schema.task import DEFAULT_SIGNATURE, PAIRS_SIGNATURE, TOKENIZE_SIGNATURE

from .models import Models
from .protocol import HTTP_CODES, Code, Json, RequestError
from .servable import Servable
from .tensors import json_to_array, to_json

MAX_TEXTS = 2048  # As OpenAI has it. A reply is written whole.

Run = Callable[[str, Arrays], Awaitable[Arrays]]  # From a signature and its inputs, through the server's queues.
Answer = Callable[[Servable, Json, Run], Awaitable[Callable[[], bytes]]]  # It returns what writes the reply.


class FieldError(RequestError):
    """A field is absent, or has a value that cannot be."""


class TooLongError(RequestError):
    """A text has too many tokens, or a request too many texts."""


class WrongModelError(RequestError):
    """No model that is served has the task."""


class Route(NamedTuple):
    name: str
    suits: Callable[[Servable], bool]
    answer: Answer
    error: Callable[[RequestError], tuple[int, Json]]  # The status and the body.
    model_field: str | None = None


def is_embedder(servable: Servable) -> bool:
    return servable.stamp.get("task") == Embedding.name


def is_reranker(servable: Servable) -> bool:
    return servable.stamp.get("task") == Regression.name and servable.stamp.get("pairs") is not False


def chosen_model(models: Models, route: Route, name: str | None, request: Json) -> Servable:
    """Clients must send some `model`, so where only one could be meant, any name means it."""
    asked = request.get(route.model_field or "")
    asked = asked if asked in models.names else None
    served = [models.find(model_pb2.ModelSpec(name=name or asked))] if name or asked else models.latest()
    if not (suited := list(filter(route.suits, served))):
        raise WrongModelError(f"{listing(each.name for each in served)} cannot {route.name}")
    if len(suited) > 1:
        how = f"as '{route.model_field}'" if route.model_field else f"in the path, as /models/NAME/{route.name}"
        raise RequestError(
            f"Name the model {how}. It is one of: {listing(each.name for each in suited)}", Code.NOT_FOUND
        )
    return suited[0]


async def _openai_embeddings(servable: Servable, request: Json, run: Run) -> Callable[[], bytes]:
    if (encoding := _field(request, "encoding_format", str, "float")) not in ("float", "base64"):
        raise FieldError("'encoding_format' must be float or base64")
    texts = _texts(request, "input")
    vectors = await _embedded(servable, request, texts, run)
    vectors = vectors if request.get("dimensions") is None else _unit_length(vectors)
    lengths = (await run(TOKENIZE_SIGNATURE, {"text": texts}))["length"]
    tokens = int(np.minimum(lengths, servable.stamp["max_length"]).sum())

    def write() -> bytes:
        rows = vectors if encoding == "float" else [base64.b64encode(row.astype("<f4")).decode() for row in vectors]
        data = [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return to_json({"object": "list", "data": data, "model": servable.name, "usage": usage}, [vectors])

    return write


async def _embed(servable: Servable, request: Json, run: Run) -> Callable[[], bytes]:
    if not (normalizes := _field(request, "normalize", bool, True)) and servable.stamp["normalize"]:
        raise FieldError("This export always normalizes; for 'normalize': false, export it with --nonormalize")
    prompt = _prompt(servable.stamp, _field(request, "prompt_name", str, None))
    vectors = await _embedded(servable, request, np.array([prompt], object) + _texts(request, "inputs"), run)
    vectors = _unit_length(vectors) if normalizes else vectors
    return lambda: to_json(vectors, [vectors])


async def _rerank(servable: Servable, request: Json, run: Run) -> Callable[[], bytes]:
    if not isinstance(request.get("query"), str) or not isinstance(request.get("texts"), list):
        raise FieldError("The request needs a string as 'query', and a list of strings as 'texts'")
    is_raw, returns_text = (_field(request, name, bool, False) for name in ("raw_scores", "return_text"))
    texts, signature = _texts(request, "texts"), DEFAULT_SIGNATURE if servable.stamp["pairs"] else PAIRS_SIGNATURE
    outputs = await run(signature, {"text": _texts(request, "query").repeat(len(texts)), "text_pair": texts})
    _check_whole(servable, request, outputs)
    logits = _BEFORE_ACTIVATION[servable.stamp.get("activation", "identity")](outputs["score"])
    scores = logits if is_raw else special.expit(logits)
    ranks = [
        {"index": index, "score": scores[index]}
        | ({"text": texts[index].decode(errors="replace")} if returns_text else {})
        for index in np.argsort(-logits, kind="stable").tolist()
    ]
    return lambda: to_json(ranks, [scores])


_BELOW_ONE = np.nextafter(np.float32(1), np.float32(0))
_BEFORE_ACTIVATION: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "identity": lambda scores: scores,
    "sigmoid": lambda scores: special.logit(scores.clip(np.finfo(np.float32).tiny, _BELOW_ONE)),
    "tanh": lambda scores: np.arctanh(scores.clip(-_BELOW_ONE, _BELOW_ONE)),
}


async def _embedded(servable: Servable, request: Json, texts: np.ndarray, run: Run) -> np.ndarray:
    size = _field(request, "dimensions", int, None)
    outputs = await run(DEFAULT_SIGNATURE, {"text": texts})
    _check_whole(servable, request, outputs)
    most = outputs["embedding"].shape[1]
    if size is not None and not 1 <= size <= most:
        raise FieldError(f"'dimensions' must be from 1 to {most}")
    return np.ascontiguousarray(outputs["embedding"][:, :size])


def _check_whole(servable: Servable, request: Json, outputs: Arrays) -> None:
    may_cut, side = _field(request, "truncate", bool, False), _field(request, "truncation_direction", str, "right")
    if not outputs["truncated"].any():
        return
    if not may_cut:
        raise TooLongError(
            f"Text {outputs['truncated'].argmax()} has more than this model's {servable.stamp['max_length']} tokens."
            " Split it, or send 'truncate': true"
        )
    if side.lower() != "right":
        raise FieldError("A text can be cut only at its end, so 'truncation_direction' must be right")


def _prompt(settings: Mapping[str, Any], name: str | None) -> bytes:
    """What to put before each text. The graph adds the export's own prompt."""
    prompts, own = settings.get("prompts") or {}, settings.get("prompt")
    if name is None or (name in prompts and prompts[name] == own):
        return b""
    if name not in prompts:
        raise FieldError(f"'prompt_name' is not one of this model's: {listing(prompts) or 'it has none'}")
    if own or not settings.get("include_prompt", True):
        raise FieldError("For that 'prompt_name', export the model with its text as --prompt")
    return prompts[name].encode()


def _texts(request: Json, name: str) -> np.ndarray:
    texts = [request[name]] if isinstance(request.get(name), str) else request.get(name)
    if isinstance(texts, list) and any(type(each) in (int, list) for each in texts[:1]):
        raise FieldError(
            f"'{name}' must hold texts, since another model's token ids mean nothing to this one."
            " In LangChain, give OpenAIEmbeddings check_embedding_ctx_length=False"
        )
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise FieldError(f"'{name}' must be a string, or a list of strings")
    if not texts or not all(texts):
        raise RequestError(f"'{name}' cannot be empty, or hold an empty string")
    if len(texts) > MAX_TEXTS:
        raise TooLongError(f"'{name}' has {len(texts)} texts, and the limit is {MAX_TEXTS}")
    return json_to_array(name, texts, tf.string)


def _field[Value, Default](request: Json, name: str, kind: type[Value], default: Default) -> Value | Default:
    if (value := request.get(name)) is not None and type(value) is not kind:
        raise FieldError(f"'{name}' must be of type {kind.__name__}")
    return default if value is None else value


def _unit_length(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), np.float32(1e-12))


def _openai_error(error: RequestError) -> tuple[int, Json]:
    status = HTTP_CODES.get(error.code, 500)
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    code = "model_not_found" if status == 404 else None
    return status, {"error": {"message": str(error), "type": kind, "param": None, "code": code}}


_TEI_ERRORS = {
    FieldError: (422, "Validation"),
    TooLongError: (413, "Validation"),
    WrongModelError: (424, "Backend"),
    Code.INVALID_ARGUMENT: (400, "Validation"),
    Code.NOT_FOUND: (404, "Validation"),
    **dict.fromkeys((Code.UNAVAILABLE, Code.RESOURCE_EXHAUSTED), (429, "Overloaded")),
}


def _tei_error(error: RequestError) -> tuple[int, Json]:
    status, kind = _TEI_ERRORS.get(type(error)) or _TEI_ERRORS.get(error.code, (424, "Backend"))
    return status, {"error": str(error), "error_type": kind}


ROUTES = {
    "/v1/embeddings": Route("embed", is_embedder, _openai_embeddings, _openai_error, "model"),
    # Hugging Face's client posts to the bare address.
    **dict.fromkeys(("/embed", "/", ""), Route("embed", is_embedder, _embed, _tei_error)),
    "/rerank": Route("rerank", is_reranker, _rerank, _tei_error),
}
