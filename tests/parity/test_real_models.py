"""Three models from the hub, in float32, against transformers."""

import copy
import json
import subprocess
import sys

import jax
import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import constants
from matplotlib import cbook
from PIL import Image

import nnjax
from nnjax.generation.text import encode_prompt
from nnjax.pretrained import Files
from tests.helpers import cast

GPT2, SMOL, VIT = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google/vit-base-patch16-224"
PROMPTS = ["The capital of France is", "Café, 東京 and 😀 are three things that a tokenizer\nshould", "def"]


@jax.jit
def logits_of(model, inputs):
    return model(inputs)


def assert_within(ours, theirs, tolerance=1e-3):
    print(f"largest difference of logits: {(error := abs(np.asarray(ours) - theirs.numpy()).max()):.1e}")
    assert error < tolerance


def skip_unless_offered(name):
    """Some mirrors of the hub lack SmolLM2. The other two models must be there, and take the same way in."""
    if name == SMOL:
        try:
            Files.open(name)
        except FileNotFoundError as error:
            pytest.skip(str(error))


@pytest.fixture(scope="module", params=[GPT2, SMOL])
def pair(request):
    skip_unless_offered(request.param)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(request.param, dtype=torch.float32)
    return nnjax.load(request.param, "float32"), theirs, transformers.AutoTokenizer.from_pretrained(request.param)


def continuation(model, tokenizer, tokens, count):
    output = model.generate(torch.tensor([tokens]), max_new_tokens=count, do_sample=False)
    return tokenizer.decode(output[0, len(tokens) :], skip_special_tokens=True)


@torch.no_grad()
def test_logits(pair):
    ours, theirs, tokenizer = pair
    tokens = ours.tokenizer.encode(text := " ".join(PROMPTS))[None]
    assert tokens.tolist() == tokenizer([text]).input_ids
    assert_within(logits_of(ours.model, tokens), theirs(torch.tensor(tokens)).logits)


@pytest.mark.parametrize("pair", [GPT2], indirect=True)
@torch.no_grad()
def test_a_longer_text_differs_by_rounding_alone(pair):
    """At a few places GPT-2 amplifies float32's rounding past 1e-3, in transformers as well."""
    ours, theirs, _ = pair
    tokens = ours.tokenizer.encode(" ".join(PROMPTS * 4))[None]
    exact = copy.deepcopy(theirs).double()(torch.tensor(tokens)).logits
    assert_within(logits := logits_of(ours.model, tokens), exact, 1e-2)
    errors = [
        abs(np.asarray(each) - exact.numpy()).max(-1) for each in (logits, theirs(torch.tensor(tokens)).logits.numpy())
    ]
    assert np.median(errors[0]) < min(5e-4, 3 * np.median(errors[1]))
    with jax.enable_x64():
        assert_within(logits_of(cast(ours.model, np.float64), tokens), exact, 1e-9)


def test_greedy_text(pair):
    ours, theirs, tokenizer = pair
    expected = [continuation(theirs, tokenizer, tokenizer(prompt).input_ids, 32) for prompt in PROMPTS]
    assert ours.generate(PROMPTS, 32, temperature=0) == expected


@pytest.mark.parametrize("pair", [SMOL], indirect=True)
def test_chat_and_its_export(pair, tmp_path):
    ours, theirs, tokenizer = pair
    messages = [{"role": "user", "content": "What is the capital of Italy?"}]
    tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert encode_prompt(ours.tokenizer, messages, chat=True) == tokens
    answer = "".join(ours.stream(messages, 100, temperature=0))
    assert answer == continuation(theirs, tokenizer, tokens, 100)
    ours.export(tmp_path)
    assert transformers.pipeline("text-generation", tmp_path)(messages, do_sample=False)[0]["generated_text"] == [
        *messages,
        {"role": "assistant", "content": answer},
    ]


@torch.no_grad()
def test_an_image_file():
    path, ours = cbook.get_sample_data("grace_hopper.jpg", asfileobj=False), nnjax.load(VIT, "float32")
    with Image.open(path) as image:
        pixels = transformers.ViTImageProcessorPil.from_pretrained(VIT)(image, return_tensors="pt").pixel_values
    theirs = transformers.AutoModelForImageClassification.from_pretrained(VIT)
    logits, own_pixels = theirs(pixels).logits, ours.preprocessing.normalize(ours.preprocessing.pixels(path)[None])
    assert_within(logits_of(ours.model, own_pixels), logits)
    expected = [theirs.config.id2label[index] for index in logits[0].topk(5).indices.tolist()]
    assert [label for label, _ in ours.classify(path)[0]] == expected


MEASURE_MEMORY = """
import re, sys, jax, nnjax.loading
peak = lambda: 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
jax.numpy.ones(1)
before, model = peak(), nnjax.load(sys.argv[1]).model
print([peak() - before, sum(leaf.nbytes for leaf in jax.tree.leaves(model))])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", [GPT2, SMOL, VIT])
def test_loading_needs_little_more_memory_than_the_weights(name, monkeypatch):
    skip_unless_offered(name)
    monkeypatch.setenv("HF_HUB_CACHE", constants.HF_HUB_CACHE)  # Otherwise the new process downloads it again.
    used, weights = json.loads(subprocess.check_output([sys.executable, "-c", MEASURE_MEMORY, name]))
    print(f"{used / 2**20:.0f} MiB for weights of {weights / 2**20:.0f} MiB")
    assert used < 1.25 * weights
