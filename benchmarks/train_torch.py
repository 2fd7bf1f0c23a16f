"""The PyTorch contender of the training benchmark: torch.compile, autocast, cuDNN's attention and fused AdamW."""

import time
from math import nan

import torch
from torch import nn
from torch.nn import functional

from benchmarks.train_cases import LEARNING_RATE, PATCH, Case, Step


class Block(nn.Module):
    def __init__(self, case: Case) -> None:
        super().__init__()
        self.case = case
        self.attention_norm, self.feed_forward_norm = nn.LayerNorm(case.width), nn.LayerNorm(case.width)
        self.fused, self.output = nn.Linear(case.width, 3 * case.width), nn.Linear(case.width, case.width)
        self.up, self.down = nn.Linear(case.width, case.hidden), nn.Linear(case.hidden, case.width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.fused(self.attention_norm(x)).split(self.case.width, 2)
        heads = [part.view(*x.shape[:2], self.case.heads, -1).swapaxes(1, 2) for part in parts]
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=self.case.family != "vit")
        x = x + self.output(mixed.swapaxes(1, 2).reshape(x.shape))
        return x + self.down(functional.gelu(self.up(self.feed_forward_norm(x)), approximate="tanh"))


class Transformer(nn.Module):
    """From inputs and targets to the loss, so that the compiler sees all of it."""

    def __init__(self, case: Case) -> None:
        super().__init__()
        self.case = case
        self.positions = nn.Parameter(torch.empty(case.length, case.width).normal_(std=0.02))
        self.blocks, self.norm = nn.Sequential(*[Block(case) for _ in range(case.blocks)]), nn.LayerNorm(case.width)
        if case.family == "vit":
            self.patches, self.head = nn.Linear(3 * PATCH**2, case.width), nn.Linear(case.width, case.outputs)
        else:
            self.head = nn.Linear(case.width, case.padded_vocabulary, bias=False)

    def forward(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        vit, side = self.case.family == "vit", self.case.image_size // PATCH
        if vit:
            x = self.patches(inputs.view(-1, side, PATCH, side, PATCH, 3).swapaxes(2, 3).flatten(3).flatten(1, 2))
        else:
            x = functional.embedding(inputs, self.head.weight)
        x = self.norm(self.blocks(x + self.positions))
        return functional.cross_entropy(self.head(x.mean(1) if vit else x.flatten(0, 1)), targets.flatten())


def compiled(case: Case) -> Step:
    """Compiling is the whole first step. Memory is the allocator's peak, which only a GPU reports."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    on_gpu = device == "cuda"
    if on_gpu:  # Leaves cuDNN, the fastest.
        torch.set_float32_matmul_precision("high")
        torch.backends.cuda.enable_flash_sdp(False)
        torch.backends.cuda.enable_mem_efficient_sdp(False)
        torch.backends.cuda.enable_math_sdp(False)
    with torch.device(device):
        model = torch.compile(Transformer(case))
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    arrays = (torch.from_numpy(array).to(device) for array in case.examples())
    batch = [array if array.is_floating_point() else array.long() for array in arrays]

    def call() -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=on_gpu):
            loss = model(*batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    start = time.perf_counter()
    float(call())
    seconds = time.perf_counter() - start
    float(call())  # The first step made the optimizer's state only after its peak.
    return Step(call, float, torch.cuda.max_memory_allocated() / 2**30 if on_gpu else nan, seconds)
