import numpy as np
import pytest
from flax import nnx

from nnjax.generation import generate
from tests import oracles
from tests.helpers import gpt_config, random_model


def next_logits(model, tokens):
    return oracles.gpt(nnx.as_pure(model), np.array([tokens[-model.config.seq_len :]]))[0, -1]


@pytest.mark.parametrize("positions", ["learned", "rope"])
def test_unequal_prompts_continue_as_if_alone_and_past_the_context(positions):
    model = random_model(gpt_config(positions=positions, num_layers=1))
    prompts = [[1, 2], [5, 4, 3, 2, 9], list(range(11))]
    for prompt, row in zip(prompts, generate(model, prompts, 10, temperature=0).tolist(), strict=True):
        assert row == [next_logits(model, prompt + row[:count]).argmax() for count in range(10)]


def test_samples_follow_the_tempered_distribution_of_the_top_tokens():
    model = random_model(gpt_config(num_layers=1))
    logits = next_logits(model, [3])[:9]
    expected = oracles.softmax(np.where(logits >= np.sort(logits)[-4], logits / 0.5, -np.inf))
    first, again, other = (
        generate(model, [[3]] * 4000, 1, temperature=0.5, top_k=4, vocab_size=9, seed=seed)[:, 0] for seed in (0, 0, 1)
    )
    np.testing.assert_allclose(np.bincount(first, minlength=9) / 4000, expected, atol=0.025)
    assert set(first) == set(np.flatnonzero(expected))
    assert (first == again).all()
    assert (first != other).any()


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [([], {}, "empty"), ([11], {}, "0 to 10"), ([1], {"temperature": -1}, "0 or more"), ([1], {"top_k": 0}, "top_k")],
)
def test_mistakes_are_explained(prompt, options, message):
    with pytest.raises(ValueError, match=message):
        generate(random_model(gpt_config()), [prompt], 3, **options)
