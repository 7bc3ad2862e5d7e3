"""A tiny random model of each current family, saved as the class that its publisher names."""

import torch
import transformers
from support import make_tokenizer

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
_STACK = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
_TEXT = _STACK | {"num_hidden_layers": 2, "num_key_value_heads": 2, "head_dim": 8}
_TEXT |= {"vocab_size": 264, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 263}
_TEXT |= {"initializer_range": 0.2, "max_position_embeddings": 2048}
_TOWER = _STACK | {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
_WINDOW = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
_DEEPSEEK = _LATENT | {"v_head_dim": 8, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_DEEPSEEK |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_DELTA = {"layer_types": ["linear_attention", "full_attention"]}
_DELTA |= {"linear_key_head_dim": 4, "linear_value_head_dim": 4}
_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8}
_NEMOTRON = {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 4, "n_groups": 1}
_NEMOTRON |= {"hybrid_override_pattern": "M*-", "num_hidden_layers": 3, "chunk_size": 8}
_GEMMA4 = _WINDOW | {"global_head_dim": 8, "vocab_size_per_layer_input": 264}


def _qwen_with_tower(text):
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0}
    tower = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "patch_size": 2}
    return {
        "text_config": _TEXT | text | {"rope_parameters": rope | {"mrope_section": [2, 1, 1]}},
        "vision_config": tower | {"out_hidden_size": 16, "num_position_embeddings": 4},
    }


def _gemma4(text):
    sound = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return {
        "text_config": _TEXT | _GEMMA4 | text,
        "vision_config": _STACK | {"num_hidden_layers": 1, "num_key_value_heads": 2, "head_dim": 8}
        | {"position_embedding_size": 4},
        "audio_config": sound | {"subsampling_conv_channels": [4, 4], "output_proj_dims": 16},
    }  # fmt: skip


# As docs/models.md names each family: its class, and the settings that make it tiny.
FAMILIES = {
    "Llama 3": ("LlamaForCausalLM", _TEXT),
    "Qwen3": ("Qwen3ForCausalLM", _TEXT),
    "Phi-4": ("Phi3ForCausalLM", _TEXT),
    "OLMo 3": ("Olmo3ForCausalLM", _TEXT | _WINDOW),
    "SmolLM3": ("SmolLM3ForCausalLM", _TEXT),
    "Gemma 3": (
        "Gemma3ForConditionalGeneration",
        {"text_config": _TEXT | _WINDOW, "vision_config": _TOWER, "mm_tokens_per_image": 4},
    ),
    "Gemma 4": ("Gemma4ForConditionalGeneration", _gemma4({"hidden_size_per_layer_input": 4})),
    "Gemma 4 MoE": (
        "Gemma4ForConditionalGeneration",
        _gemma4(
            {"hidden_size_per_layer_input": 0, "enable_moe_block": True, "attention_k_eq_v": True}
            | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
            | {"num_global_key_value_heads": 1}
        ),
    ),
    "Mistral 3": (
        "Mistral3ForConditionalGeneration",
        {
            "text_config": _TEXT | {"model_type": "mistral"},
            "vision_config": _TOWER | {"model_type": "pixtral", "head_dim": 8},
        },
    ),
    "Llama 4": (
        "Llama4ForConditionalGeneration",
        {
            "text_config": _TEXT | _LOCAL_EXPERTS | {"intermediate_size_mlp": 32},
            "vision_config": _TOWER | {"vision_output_dim": 16}
            | {"projector_input_dim": 16, "projector_output_dim": 16},
        },
    ),
    "Qwen3-VL": ("Qwen3VLForConditionalGeneration", _qwen_with_tower({})),
    "Qwen3.5": ("Qwen3_5ForConditionalGeneration", _qwen_with_tower(_DELTA)),
    "Qwen3.5 MoE": (
        "Qwen3_5MoeForConditionalGeneration",
        _qwen_with_tower(_DELTA | _EXPERTS | {"shared_expert_intermediate_size": 16}),
    ),
    "Qwen3 MoE": ("Qwen3MoeForCausalLM", _TEXT | _EXPERTS),
    "Mixtral": ("MixtralForCausalLM", _TEXT | _LOCAL_EXPERTS),
    "DeepSeek-V3": ("DeepseekV3ForCausalLM", _TEXT | _DEEPSEEK),
    "gpt-oss": ("GptOssForCausalLM", _TEXT | _LOCAL_EXPERTS | _WINDOW),
    "Nemotron-H": ("NemotronHForCausalLM", _TEXT | _NEMOTRON),
    "Falcon-H1": ("FalconH1ForCausalLM", _TEXT | _MAMBA | {"mamba_d_ssm": 32}),
    "Granite 4": (
        "GraniteMoeHybridForCausalLM",
        _TEXT | _MAMBA | _LOCAL_EXPERTS
        | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 16},
    ),
    "LFM2": ("Lfm2ForCausalLM", _TEXT | {"layer_types": ["conv", "full_attention"]}),
}  # fmt: skip


def make_checkpoint(family, folder):
    name, settings = FAMILIES[family]
    kind, tokenizer = getattr(transformers, name), make_tokenizer()
    torch.manual_seed(0)
    kind(kind.config_class(**settings)).save_pretrained(folder)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


def as_published(folder):
    """The model in plain Transformers, as the class that its config names."""
    [name] = transformers.AutoConfig.from_pretrained(folder).architectures
    model, report = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    return model.eval()
