"""Llama, and its variants Mistral (a window) and Qwen2 (biases on query, key and value)."""

from nnjax.models import GPTConfig
from nnjax.ops import RopeScaling
from nnjax.pretrained.family import Family, Settings, require

_SCALING = {
    "factor": "factor",
    "original_length": "original_max_position_embeddings",
    "low_turns": "low_freq_factor",
    "high_turns": "high_freq_factor",
}


def _read(settings: Settings) -> GPTConfig:
    variant, width, heads = settings["model_type"], settings["hidden_size"], settings["num_attention_heads"]
    # transformers 5 gathers in rope_parameters what earlier versions wrote in three places.
    rope = settings | (settings.get("rope_scaling") or settings.get("rope_parameters") or {})
    if (length := _SCALING["original_length"]) in settings:  # For this one, transformers prefers the top level.
        rope[length] = settings[length]
    rope["rope_type"] = rope.get("rope_type", rope.get("type"))
    require(rope, rope_type=("default", "llama3"), partial_rotary_factor=(1,), hidden_act=("silu", "swish"))
    scaling = {ours: rope[theirs] for ours, theirs in _SCALING.items()} if rope["rope_type"] == "llama3" else None
    bias = variant == "llama" and bool(settings.get("mlp_bias"))
    config = GPTConfig(
        vocab_size=settings["vocab_size"],
        seq_len=settings["max_position_embeddings"],
        d_model=width,
        num_heads=heads,
        num_kv_heads=settings.get("num_key_value_heads"),
        d_ff=settings["intermediate_size"],
        num_layers=settings["num_hidden_layers"],
        norm="rms",
        norm_eps=settings.get("rms_norm_eps", 1e-6),
        activation="swiglu",
        positions="rope",
        rope_layout="half",
        rope_base=float(rope.get("rope_theta", 10000)),
        rope_scaling=RopeScaling(**scaling) if scaling else None,
        window=_read_window(settings),
        bias=bias,
        qkv_bias=bias or variant == "qwen2",
        head_bias=False,
        tied_head=settings.get("tie_word_embeddings", False),
    )
    require(settings, head_dim=(config.head_width,))
    if variant == "llama" and bool(settings.get("attention_bias")) != bias:
        raise ValueError("attention_bias and mlp_bias differ, which nnjax does not implement.")
    return config


def _read_window(settings: Settings) -> int | None:
    window, layers = settings.get("sliding_window", 4096), range(settings["num_hidden_layers"])
    if settings["model_type"] == "mistral":
        require(settings, layer_types=(["full_attention" if window is None else "sliding_attention"] * len(layers),))
        return window
    if settings["model_type"] == "llama" or not settings.get("use_sliding_window"):
        return None
    sliding = {kind == "sliding_attention" for kind in settings.get("layer_types") or ()}
    sliding = sliding or {layer >= settings.get("max_window_layers", 28) for layer in layers}
    if len(sliding) > 1:
        raise ValueError(
            "layer_types or max_window_layers gives only some blocks a window, which nnjax does not implement."
        )
    return window if True in sliding else None


def _write(config: GPTConfig) -> Settings:
    variant: Settings
    if config.has_qkv_bias and not config.bias:
        variant = {"model_type": "qwen2", "use_sliding_window": config.window is not None, "max_window_layers": 0}
    elif config.window is not None:
        variant = {"model_type": "mistral"}
    else:
        variant = {"model_type": "llama", "attention_bias": config.bias, "mlp_bias": config.bias}
    scaling = config.rope_scaling and {theirs: getattr(config.rope_scaling, ours) for ours, theirs in _SCALING.items()}
    return variant | {
        "architectures": [f"{variant['model_type'].capitalize()}ForCausalLM"],
        "vocab_size": config.vocab_size,
        "max_position_embeddings": config.seq_len,
        "hidden_size": config.d_model,
        "num_attention_heads": config.num_heads,
        "num_key_value_heads": config.num_kv_heads,
        "intermediate_size": config.d_ff,
        "num_hidden_layers": config.num_layers,
        "rms_norm_eps": config.norm_eps,
        "hidden_act": "silu",
        "rope_theta": config.rope_base,
        "rope_scaling": scaling and {"rope_type": "llama3", **scaling},
        "sliding_window": config.window,
        "tie_word_embeddings": config.tied_head,
    }


_NAMES = {
    "token_embedding": "model.embed_tokens",
    "blocks.{}.attention_norm": "model.layers.{}.input_layernorm",
    "blocks.{}.attention.query": "model.layers.{}.self_attn.q_proj",
    "blocks.{}.attention.key": "model.layers.{}.self_attn.k_proj",
    "blocks.{}.attention.value": "model.layers.{}.self_attn.v_proj",
    "blocks.{}.attention.output": "model.layers.{}.self_attn.o_proj",
    "blocks.{}.feed_forward_norm": "model.layers.{}.post_attention_layernorm",
    "blocks.{}.feed_forward.gate": "model.layers.{}.mlp.gate_proj",
    "blocks.{}.feed_forward.up": "model.layers.{}.mlp.up_proj",
    "blocks.{}.feed_forward.down": "model.layers.{}.mlp.down_proj",
    "final_norm": "model.norm",
    "head": "lm_head",
}

LLAMA = Family(_read, _write, "model.", _NAMES, ignored=r".*rotary_emb\.inv_freq")
