"""GPT-2."""

from nnjax.models import GPTConfig
from nnjax.pretrained.family import Family, Settings, read_activation, require, write_activation


def _read(settings: Settings) -> GPTConfig:
    require(
        settings, scale_attn_weights=(True,), scale_attn_by_inverse_layer_idx=(False,), add_cross_attention=(False,)
    )
    return GPTConfig(
        vocab_size=settings["vocab_size"],
        seq_len=settings["n_positions"],
        d_model=settings["n_embd"],
        num_heads=settings["n_head"],
        d_ff=settings.get("n_inner") or 4 * settings["n_embd"],
        num_layers=settings["n_layer"],
        norm_eps=settings.get("layer_norm_epsilon", 1e-5),
        activation=read_activation(settings, "activation_function", "gelu_new"),
        tied_head=settings.get("tie_word_embeddings", True),
        head_bias=False,
    )


def _write(config: GPTConfig) -> Settings:
    return {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "vocab_size": config.vocab_size,
        "n_positions": config.seq_len,
        "n_embd": config.d_model,
        "n_head": config.num_heads,
        "n_inner": config.d_ff,
        "n_layer": config.num_layers,
        "layer_norm_epsilon": config.norm_eps,
        "activation_function": write_activation(config.activation),
        "tie_word_embeddings": config.tied_head,
        "embd_pdrop": config.dropout,
        "resid_pdrop": config.dropout,
        "attn_pdrop": 0.0,
    }


_NAMES = {
    "token_embedding": "transformer.wte",
    "position_embedding.table": "transformer.wpe",
    "blocks.{}.attention_norm": "transformer.h.{}.ln_1",
    "blocks.{}.attention.query": "transformer.h.{}.attn.c_attn",
    "blocks.{}.attention.key": "transformer.h.{}.attn.c_attn",
    "blocks.{}.attention.value": "transformer.h.{}.attn.c_attn",
    "blocks.{}.attention.output": "transformer.h.{}.attn.c_proj",
    "blocks.{}.feed_forward_norm": "transformer.h.{}.ln_2",
    "blocks.{}.feed_forward.up": "transformer.h.{}.mlp.c_fc",
    "blocks.{}.feed_forward.down": "transformer.h.{}.mlp.c_proj",
    "final_norm": "transformer.ln_f",
    "head": "lm_head",
}

GPT2 = Family(_read, _write, "transformer.", _NAMES, ignored=r"h\.\d+\.attn\.(masked_)?bias")
