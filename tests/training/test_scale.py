"""Devices and accumulation change where the work is done, and not its result."""

import re

import jax
import numpy as np
import pytest

from nnjax import optim
from nnjax.data.batches import IGNORED
from nnjax.models import build_model
from nnjax.training import Layout, classification, fit, next_token
from nnjax.training.step import State, make_train_step, split
from tests.helpers import assert_close, gpt_config, normal, random_model, vit_config

ONE_DEVICE = Layout(jax.devices()[:1])


def packed_batch(step):
    """The rows have very different numbers of targets."""
    random = np.random.default_rng(step)
    tokens, segments = random.integers(11, size=(8, 9)), np.sort(random.integers(3, size=(8, 8)))
    return tokens[:, :-1], np.where(np.tri(8, dtype=bool), tokens[:, 1:], IGNORED), segments


def image_batch(step):
    return normal(8, 4, 6, 3, seed=step).astype(np.float32), np.arange(8) % 5


def losses_of(config, objective, batch_at, **options):
    """Without Adam, which would blow up the rounding noise in the zero gradient of a bias before a BatchNorm."""
    options |= {"steps": 3, "log_every": 1, "validation": lambda: [batch_at(9)]}
    history = fit(random_model(config), optim.muon(0.02), objective, batch_at, **options)
    return [line["loss"] for line in history] + [history[-1]["val_loss"]]


def test_packed_documents_with_fsdp_and_accumulation():
    task = gpt_config(num_layers=1, bias=False, norm="rms"), next_token(), packed_batch
    assert_close(losses_of(*task, layout=Layout(fsdp=True), accumulate=2), losses_of(*task, layout=ONE_DEVICE))


@pytest.mark.slow
def test_batch_norm_and_dropout_on_four_devices():
    task = vit_config(num_layers=1, norm="batch", bias=False, dropout=0.1), classification(), image_batch
    expected = losses_of(*task, layout=ONE_DEVICE)
    for layout in None, Layout(fsdp=True):
        assert_close(losses_of(*task, layout=layout), expected)


def test_a_packed_document_sees_no_other():
    model, (tokens, targets, _) = random_model(gpt_config(num_layers=1)), packed_batch(0)
    score = jax.jit(lambda *batch: next_token()(model, batch, None)["loss"].sum)
    segments = np.tile(np.repeat([0, 1], 4), (8, 1))
    assert_close(score(tokens, targets, segments), score(tokens.reshape(16, 4), targets.reshape(16, 4)))


@pytest.mark.slow
def test_under_fsdp_each_device_makes_and_keeps_a_quarter_and_only_weights_are_gathered():
    layout, optimizer = Layout(fsdp=True), optim.muon_adamw(0.02)
    graph, weights = split(layout.create(lambda: build_model(gpt_config(num_layers=1, vocab_size=12, seq_len=20))))
    state = State(weights, layout.compute(optimizer.init, weights.params))
    batch = layout.share_out((np.zeros((4, 19), np.int32),) * 3)
    step = make_train_step(graph, optimizer, next_token(), layout).lower(state, batch, 1).compile()
    for _ in range(2):
        arrays = [array for array in jax.tree.leaves(state) if array.ndim]
        assert {array.size / shard.data.size for array in arrays for shard in array.addressable_shards} == {4}
        state, _ = step(state, batch, 1)
    moved = re.findall(r"= (.*) (?:all-gather|all-to-all|collective-permute)\(", step.as_text())
    assert moved
    assert not [shape for shape in moved if re.search(r"\b(19|76)\b", shape)]
