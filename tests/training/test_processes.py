"""`nnjax train` in processes of its own, which are killed, or work together over loopback."""

import json
import multiprocessing
import os
import random
import signal
import socket
import subprocess
import sys
import time

import jax
import numpy as np
import pytest

from nnjax.checkpoint import Run
from nnjax.metrics import read_metrics
from tests.helpers import assert_close

pytestmark = pytest.mark.slow

TINY = "model.d_model=16", "model.num_heads=2", "model.d_ff=16", "model.num_layers=1", "model.dropout=0.1"
PROGRAM = """
import os
os.environ.update(environment)
import jax
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", devices)
if cache:
    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
from nnjax.cli import app
app(arguments)
"""


@pytest.fixture
def start():
    """Forks from a server that has done the imports."""
    context, processes = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload(["nnjax.cli.training", "orbax.checkpoint"])

    def start(*arguments, devices=1, cache=None, **environment):
        environment["XDG_CACHE_HOME"] = os.environ["XDG_CACHE_HOME"]
        names = {"arguments": ["train", *map(str, arguments)], "devices": devices, "cache": cache and str(cache)}
        processes.append(context.Process(target=exec, args=(PROGRAM, {**names, "environment": environment})))
        processes[-1].start()
        return processes[-1]

    yield start
    for process in processes:
        process.kill()


@pytest.fixture
def text(tmp_path):
    words = random.Random(0).choices(["one ", "two ", "three. "], k=900)
    lines = (json.dumps({"text": "".join(words[at : at + 1 + at % 7])}) for at in range(0, 900, 4))
    (tmp_path / "text.jsonl").write_text("\n".join(lines))
    return "shakespeare-cpu", *TINY, f"data.path={tmp_path / 'text.jsonl'}", "model.seq_len=16", "train.log_every=1"


@pytest.fixture
def images(tmp_path):
    np.savez(tmp_path / "images.npz", images=np.random.default_rng(0).random((50, 14, 14)), labels=np.arange(50) % 2)
    options = "model.image_size=14", "model.norm=batch", "model.bias=false", "data.flip=true", "train.log_every=1"
    return "mnist-vit", *TINY, f"data.path={tmp_path / 'images.npz'}", "optimizer.name=muon", *options


def exit_codes(*processes):
    return [process.join() or process.exitcode for process in processes]


def wait_until(condition, process):
    while not condition():
        assert process.is_alive()
        time.sleep(0.002)


def metrics_of(run):
    return [{**line, "seconds": 0} for line in read_metrics(run / "metrics.jsonl")]


def on_two_hosts(start, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    cluster = {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address, "JAX_NUM_PROCESSES": "2"}
    return [start(*arguments, devices=2, JAX_PROCESS_ID=index, **cluster) for index in "01"]


def test_twenty_kills_change_nothing(tmp_path, start, text):
    command, cache = (*text, "train.steps=300", "train.eval_every=5", "--out"), tmp_path / "compiled"
    whole, killed, chance, during_a_save = tmp_path / "whole", tmp_path / "killed", random.Random(0), 0
    assert exit_codes(start(*command, whole, cache=cache)) == [0]

    def latest():
        return max(Run(killed).checkpoints.steps(), default=0)

    def saving():
        return any(killed.glob("checkpoints/*.partial*"))

    for kill in range(20):
        before, process = latest(), start(*command, killed, cache=cache)
        if kill % 2:  # The others strike while it starts, recovers or takes its first steps.
            wait_until(lambda before=before: latest() > before, process)
        time.sleep(chance.uniform(0, 0.1 if kill % 2 else 1.5))
        if kill % 4 == 1:
            wait_until(saving, process)
        process.kill()
        assert exit_codes(process) == [-signal.SIGKILL]
        during_a_save += saving()
    assert during_a_save >= 3
    assert 0 < latest() < 300

    assert exit_codes(start(*command, killed, cache=cache)) == [0]
    assert metrics_of(killed) == metrics_of(whole)
    assert [line["step"] for line in metrics_of(killed)] == list(range(1, 301))
    ours, theirs = ([np.asarray(x).tobytes() for x in jax.tree.leaves(Run(run).load()[0])] for run in (killed, whole))
    assert ours == theirs


@pytest.mark.parametrize(("task", "fsdp"), [("text", True), ("images", False)])
def test_two_hosts_match_one_device_and_stop_together(tmp_path, start, request, task, fsdp):
    command = *request.getfixturevalue(task), "train.steps=12", "train.eval_every=6", "train.batch_size=8"
    assert exit_codes(start(*command, "--out", tmp_path / "one")) == [0]

    hosts = on_two_hosts(start, *command, f"train.fsdp={fsdp}", "--out", tmp_path / "two")
    wait_until((tmp_path / "two/metrics.jsonl").exists, hosts[0])
    hosts[1].terminate()
    assert exit_codes(*hosts) == [143, 143]
    assert 0 < Run(tmp_path / "two").checkpoints.steps()[0] < 12
    resumed = (
        on_two_hosts(start, *command, "--out", tmp_path / "two")
        if fsdp
        else [start(*command, "--out", tmp_path / "two")]
    )
    assert set(exit_codes(*resumed)) == {0}

    for ours, theirs in zip(metrics_of(tmp_path / "two"), metrics_of(tmp_path / "one"), strict=True):
        assert ours.keys() == theirs.keys()
        assert_close([ours["loss"], ours.get("val_loss", 0)], [theirs["loss"], theirs.get("val_loss", 0)], 1e-4)


def test_training_outlives_the_reader_of_its_output(tmp_path):
    (tmp_path / "a.txt").write_text("one two three " * 600)
    settings = *TINY, f"data.path={tmp_path / 'a.txt'}", "train.steps=2", f"--out={tmp_path / 'run'}"
    command = [sys.executable, "-m", "nnjax", "train", "demo", *settings]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.close()
    assert (process.returncode, Run(tmp_path / "run").checkpoints.steps()) == (0, [2])
