from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from flax import nnx

from nnjax import GPT
from nnjax.generation import Sampler, generate, loop
from nnjax.layers import Linear, layer
from pallas_kernels import use_references
from tests import oracles
from tests.helpers import assert_close, gpt_config, jit, normal, random_model

MODERN = {"norm": "rms", "qk_norm": True, "activation": "swiglu"}
SCHEMES = [
    {"positions": "learned", "tied_head": True},
    {"positions": "sinusoidal", "num_kv_heads": 1},
    {"positions": "rope", "num_kv_heads": 1, "window": 3, "bias": False, "qkv_bias": True, **MODERN},
    {"positions": "alibi", "num_heads": 4, "num_kv_heads": 2, "activation": "relu_squared"},
]


def next_logits(model, tokens):
    return oracles.gpt(nnx.as_pure(model), np.array([tokens]))[0, -1]


def greedy(model, prompt, count, stride=1, penalty=1):
    tokens, start = list(prompt), 0
    for _ in range(count):
        while len(tokens) - start > model.config.seq_len:
            start += stride
        logits = next_logits(model, tokens[start:])
        for token in set(tokens):
            logits[token] *= penalty if logits[token] < 0 else 1 / penalty
        tokens.append(logits.argmax())
    return tokens[len(prompt) :]


@pytest.mark.parametrize("scheme", SCHEMES, ids=lambda scheme: scheme["positions"])
def test_prompts_together_and_alone_give_the_logits_of_a_full_pass(scheme):
    model = random_model(gpt_config(**scheme))
    prefill, decode = jit(partial(GPT.prefill, capacity=8)), jit(GPT.decode)
    padded = {2: [99, -1, 99, 1, 2, 99], 5: [5, 4, 3, 2, 9, -1]}
    for lengths in [2, 5], [2], [5]:
        rows = [padded[length][5 - length : 5] for length in lengths]
        logits, cache = prefill(model, np.array([padded[length] for length in lengths]), 5 - np.array(lengths), 5)
        for token in 7, 0, 10, 3:
            assert_close(logits, [next_logits(model, row) for row in rows])
            rows = [[*row, token] for row in rows]
            logits, cache = decode(model, np.full(len(rows), token), cache)
        assert np.isnan(logits).all(), "a ninth token does not fit"


@pytest.mark.parametrize("scheme", [SCHEMES[0], *(pytest.param(each, marks=pytest.mark.slow) for each in SCHEMES[1:])])
def test_unequal_prompts_continue_as_if_alone_and_past_the_context(scheme):
    model = random_model(gpt_config(**scheme, num_layers=1))
    for prompts in [[1, 2], [5, 4, 3, 2, 9]], [[3], list(range(11))]:
        for options in {}, {"stride": 3}:
            expected = [greedy(model, prompt, 12, **options) for prompt in prompts]
            assert generate(model, prompts, 12, temperature=0, **options) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", SCHEMES, ids=lambda scheme: scheme["positions"])
def test_decoding_in_bfloat16_gives_the_logits_of_a_full_pass(scheme):
    """At these sizes, a Hopper GPU takes the kernels."""
    model = random_model(gpt_config(**scheme, d_model=128, d_ff=256, seq_len=200, dtype="bfloat16"))
    model = jax.tree.map(lambda array: array / 4 if array.ndim == 2 else array, model)
    tokens, first = np.random.default_rng(0).integers(11, size=(3, 200)), np.array([0, 3, 1])
    cache, decode = jax.jit(partial(GPT.prefill, capacity=200))(model, tokens[:, :4], first, 4)[1], jax.jit(GPT.decode)
    model_on_device = jax.device_put(model)
    for slot in range(4, 200):
        logits, cache = decode(model_on_device, tokens[:, slot], cache)
        if slot % 65 == 4:
            rows = (row[start : slot + 1] for row, start in zip(tokens, first, strict=True))
            assert_close(logits, [next_logits(model, row) for row in rows], 0.02)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("length", "backends"), [(5, nullcontext), (150, nullcontext), (5, use_references)], ids=["short", "long", "plain"]
)
def test_greedy_tokens_in_bfloat16_are_the_likeliest_to_rounding(length, backends):
    model = random_model(gpt_config(d_model=128, d_ff=256, seq_len=200, dtype="bfloat16"))
    model = jax.tree.map(lambda array: array / 4 if array.ndim == 2 else array, model)
    prompts = [np.random.default_rng(size).integers(11, size=size).tolist() for size in (length, length - 2)]
    with backends():
        rows = generate(model, prompts, 20, temperature=0)
    for prompt, row in zip(prompts, rows, strict=True):
        logits = oracles.gpt(nnx.as_pure(model), np.array([prompt + row]))[0, -21:-1]
        assert_close(logits[np.arange(20), row], logits.max(1), 0.02)


@layer
class DoubledLinear(Linear):
    def __call__(self, x):
        return 2 * super().__call__(x)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", SCHEMES, ids=lambda scheme: scheme["positions"])
def test_the_fused_step_gives_the_logits_of_a_full_pass_and_skips_no_layer_of_the_users(scheme, monkeypatch):
    model, tokens = random_model(gpt_config(**scheme, norm_eps=0.01)), np.array([[3, 1, 4, 1, 5]])
    network = model.blocks[1].feed_forward
    model.blocks[1] = replace(model.blocks[1], feed_forward=replace(network, down=DoubledLinear(*network.down.weights)))
    monkeypatch.setattr(jax, "default_backend", lambda: "other")
    _, cache = jit(partial(GPT.prefill, capacity=6))(model, tokens[:, :4], np.array([0]), 4)
    assert [own.projection is None for own in cache.blocks] == [False, True]
    assert_close(jit(GPT.decode)(model, tokens[:, 4], cache)[0], jit(GPT.__call__)(model, tokens)[:, 4])


@pytest.mark.slow
def test_the_loop_of_accelerators_gives_the_same_tokens(monkeypatch):
    """It takes several steps a call, and joins the projections."""
    model = random_model(gpt_config(num_kv_heads=1, num_layers=1, seq_len=24, positions="rope"))
    monkeypatch.setattr(jax, "default_backend", lambda: "other")
    prompts = [[1, 2], [5, 4, 3]]
    expected = [greedy(model, prompt, 40, stride=6, penalty=3) for prompt in prompts]
    assert generate(model, prompts, 40, temperature=0, stride=6, repetition_penalty=3) == expected
    assert len(set(expected[0])) > 3


def test_each_row_stops_before_its_end_token():
    model, prompts = random_model(gpt_config(num_layers=1)), [[1, 2], [5, 4, 3]]
    whole = generate(model, prompts, 30, temperature=5)
    ends = [min(row.index(token) for token in (3, 7) if token in row) for row in whole]
    assert ends[0] != ends[1]
    expected = [row[:end] for row, end in zip(whole, ends, strict=True)]
    assert generate(model, prompts, 10**9, temperature=5, end_tokens=[3, 7]) == expected
    assert generate(model, prompts, 30, temperature=5, seed=1) != whole


@pytest.mark.slow
def test_other_prompts_and_numbers_compile_nothing():
    config = gpt_config(num_layers=1, seq_len=300)
    generate(random_model(config), [[1]], 5, temperature=0.5, top_p=0.5)
    prefill, decode = loop._prefill.__wrapped__, loop._decode.__wrapped__
    compiled = prefill._cache_size(), decode._cache_size()
    [row] = generate(random_model(config), [[2] * 30], 90, temperature=9, top_p=0.9, seed=3)
    assert (len(row), prefill._cache_size(), decode._cache_size()) == (90, *compiled)


@pytest.mark.slow
def test_spare_ids_are_never_drawn():
    [row] = generate(random_model(gpt_config(num_layers=1)), [[1]], 60, temperature=9, vocab_size=3)
    assert set(row) == {0, 1, 2}


@pytest.mark.parametrize(("top_k", "top_p"), [(None, 1), (4, 1), (None, 0.8), (5, 0.6), (99, 1e-9)])
def test_samples_follow_the_tempered_distribution_of_the_top_tokens(top_k, top_p):
    logits = 0.4 * normal(9)
    order, expected = np.argsort(-logits)[:top_k], np.zeros(9)
    probabilities = oracles.softmax(logits[order] / 0.5)
    kept = order[probabilities.cumsum() - probabilities < top_p]
    expected[kept] = oracles.softmax(logits[kept] / 0.5)
    sampler = Sampler.init(temperature=0.5, top_k=top_k, top_p=top_p)
    tokens = np.asarray(jit(Sampler.__call__)(sampler, np.tile(logits, (8000, 1)), None, 0))
    np.testing.assert_allclose(np.bincount(tokens, minlength=9) / 8000, expected, atol=0.02)
    assert set(tokens) == set(kept)


def test_damaged_weights_give_an_error_and_no_text():
    model = random_model(gpt_config(num_layers=1))
    model.final_norm.scale.set_value(np.full(8, np.nan, np.float32))
    with pytest.raises(FloatingPointError, match="not finite"):
        generate(model, [[1, 2], [3]], 3, temperature=5)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "empty"),
        ([11], {}, "0 to 10"),
        ([1], {"temperature": -1}, "0 or more"),
        ([1], {"top_k": 0}, "top_k"),
        ([1], {"top_p": 0}, "top_p"),
        ([1], {"repetition_penalty": 0}, "repetition_penalty"),
    ],
)
def test_mistakes_are_explained(prompt, options, message):
    with pytest.raises(ValueError, match=message):
        generate(random_model(gpt_config()), [prompt], 3, **options)
