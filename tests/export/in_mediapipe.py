"""Answers texts with the `mediapipe` package. It reports its use to its makers, so it runs without a network."""

import json
import subprocess
import sys
from unittest import mock


def can_isolate():
    return subprocess.run("unshare --net --map-root-user true", shell=True, capture_output=True).returncode == 0


def ask_mediapipe(file, method, texts):
    command = ["unshare", "--net", "--map-root-user", sys.executable, "-P", __file__, file, method]
    return json.loads(
        subprocess.run(command, input=json.dumps(texts).encode(), stdout=subprocess.PIPE, check=True).stdout
    )


if __name__ == "__main__":
    sys.modules["cv2"] = mock.MagicMock()  # It only draws on pictures.
    sys.modules["tensorflow"] = None
    from mediapipe.tasks.python import text

    file, method = sys.argv[1:]
    with (text.TextClassifier if method == "classify" else text.TextEmbedder).create_from_model_path(file) as task:
        results = list(map(getattr(task, method), json.load(sys.stdin)))
    if method == "classify":
        answers = [
            {each.category_name: each.score for each in found.classifications[0].categories} for found in results
        ]
    else:
        answers = [found.embeddings[0].embedding.tolist() for found in results]
    print(json.dumps(answers))
