"""The contenders of the attention benchmark that run in PyTorch."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

from benchmarks.attention_cases import Case

Attend = Callable[..., torch.Tensor]


def wait(_: Any) -> None:
    torch.cuda.synchronize()


def passes(contender: str, case: Case) -> list[Callable[[], Any]]:
    """Calls that run the forward pass, and both passes, on new inputs."""
    attend = {"cuDNN, PyTorch": cudnn, "FlexAttention": flex}[contender](case)
    *qkv, d_out = (torch.randn(shape, dtype=torch.bfloat16, device="cuda").swapaxes(1, 2) for shape in case.shapes())
    for x in qkv:
        x.requires_grad_()
    return [lambda: attend(*qkv), lambda: torch.autograd.grad(attend(*qkv), qkv, d_out)]


def cudnn(case: Case) -> Attend:
    attend = functools.partial(torch.nn.functional.scaled_dot_product_attention, is_causal=case.causal, enable_gqa=True)
    return sdpa_kernel(SDPBackend.CUDNN_ATTENTION)(attend)


@functools.cache
def flex(case: Case) -> Attend:
    """Building the block mask is not timed, since a model does it once for all layers."""
    ids, slopes = (torch.from_numpy(x).cuda() for x in (case.documents(), case.slopes()))

    def sees(example: Any, head: Any, query: Any, key: Any) -> Any:
        return (key <= query) & (ids[example, key] == ids[example, query]) if case.mask == "documents" else key <= query

    def tilt(score: Any, example: Any, head: Any, query: Any, key: Any) -> Any:
        return score - slopes[head] * (query - key)

    return functools.partial(
        torch.compile(flex_attention.flex_attention, dynamic=False),
        block_mask=flex_attention.create_block_mask(sees, case.batch, None, case.length, case.length, device="cuda"),
        score_mod=tilt if case.mask == "alibi" else None,
        enable_gqa=True,
    )
