"""Tiny language models with linear-attention, state-space or convolution layers."""

from tests.language import make_model

_LINEAR, _FULL = "linear_attention", "full_attention"
_SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_key_value_heads": 4}
_DELTA = {
    "layer_types": [_LINEAR, _FULL],
    "head_dim": 8,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 8}
_EXPERTS = {"num_experts": 4, "moe_intermediate_size": 16, "num_experts_per_tok": 2}

HYBRIDS = {
    "qwen3_5_text": _DELTA,
    "qwen3_next": _DELTA | _EXPERTS | {"shared_expert_intermediate_size": 16},
    "olmo_hybrid": _DELTA,
    # With a bias, padding would reach the convolution even where it is masked.
    "lfm2": {"layer_types": ["conv", _FULL], "conv_bias": True},
    "lfm3": {
        "num_hidden_layers": 3,
        "layer_types": ["conv", "sliding_attention", _FULL],
        "head_dim": 8,
        "sliding_window": 8,
    },
    "mamba": {},
    "falcon_mamba": {},
    "mamba2": {"num_heads": 8, "head_dim": 8, "state_size": 8, "n_groups": 1, "chunk_size": 8},
    "falcon_h1": _MAMBA2 | {"mamba_d_ssm": 64},
    "bamba": _MAMBA2 | {"attn_layer_indices": [1]},
    "granitemoehybrid": _MAMBA2 | {"layer_types": [_LINEAR, _FULL]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2},
    "nemotron_h": {
        "layers_block_type": [_LINEAR, _FULL, "mlp"],
        "num_hidden_layers": 3,
        "mamba_num_heads": 8,
        "mamba_head_dim": 8,
        "ssm_state_size": 8,
        "chunk_size": 8,
    },
    "zamba2": {
        "num_hidden_layers": 4,
        "layers_block_type": [_LINEAR, "hybrid"] * 2,
        "mamba_d_state": 8,
        "chunk_size": 8,
    },
    "minimax": {"layer_types": [_LINEAR, _FULL], "block_size": 8},
}


def make_hybrid(folder, kind, **sizes):
    return make_model(folder, kind=kind, **_SMALL | HYBRIDS[kind] | sizes)
