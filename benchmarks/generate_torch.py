"""The rows of benchmarks/generate.py for transformers, which may live in another environment."""

import sys
from functools import partial

import torch
import transformers

from benchmarks.timing import milliseconds


def main(batch: int, length: int, new: int) -> None:
    on_gpu = torch.cuda.is_available()
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config()).eval()
    model = model.to("cuda", torch.bfloat16) if on_gpu else model
    prompts = torch.randint(model.config.vocab_size, (batch, length), device=model.device)
    options = {"attention_mask": torch.ones_like(prompts), "max_new_tokens": new, "eos_token_id": None}
    # On a GPU, a static cache makes transformers compile the step.
    for name, cache in [("transformers", "dynamic"), ("transformers, compiled", "static")][: 1 + on_gpu]:
        call = partial(model.generate, prompts, **options, do_sample=False, cache_implementation=cache)
        time = milliseconds(call, torch.Tensor.cpu, calls=1, rounds=3)
        print(f"batch {batch:<4}{name:<24}{1000 * batch * new / time:>10,.1f}", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
