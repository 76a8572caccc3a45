import contextlib
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf

from tests.resources import free_ports
from tests.training import cluster


@pytest.mark.slow
def test_a_run_on_remote_workers_is_killed_and_resumes_to_the_weights_of_a_local_one(corpus, tmp_path):
    addresses = [f"127.0.0.1:{port}" for port in free_ports(2)]
    script, environment = [sys.executable, cluster.__file__], os.environ | {"no_proxy": "127.0.0.1,localhost"}
    (elsewhere := tmp_path / "elsewhere").mkdir()

    def train(**variables):
        # A relative path leads nowhere on the workers, like any local path on a TPU's hosts.
        command = [*script, "train", *addresses, corpus.folder, "remote"]
        return subprocess.run(command, env=environment | variables, cwd=tmp_path, stdout=subprocess.PIPE, timeout=400)

    with contextlib.ExitStack() as stack:
        for index in "01":
            worker = subprocess.Popen([*script, "worker", *addresses, index], env=environment, cwd=elsewhere)
            stack.enter_context(worker)
            stack.callback(worker.kill)
        assert train(KILLED_AT_STEP="4").returncode == -signal.SIGKILL
        resumed = train()
    assert (resumed.returncode, int(resumed.stdout), list(elsewhere.iterdir())) == (0, 2, [])

    cluster.train([tf.distribute.get_strategy()] * 2, corpus.folder, tmp_path / "local")
    for stage in ("pretrained", "tuned"):
        local, remote = (
            safetensors.numpy.load_file(tmp_path / name / stage / "model.safetensors") for name in ("local", "remote")
        )
        for name in local:
            np.testing.assert_allclose(remote[name], local[name], atol=2e-4, err_msg=name)
