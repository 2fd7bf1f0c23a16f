"""Generation from a GPT: the decoding loop, the choice of each token, and prompts and continuations as text."""

from nnjax.generation.loop import generate, stream
from nnjax.generation.sampling import Sampler

__all__ = ["Sampler", "generate", "stream"]
