"""diffusers' real pipelines round the tiny transformers, with random text encoders and VAEs."""

import diffusers
import torch
import transformers

from tests.models.omnigen2.golden import CHECKPOINT
from tests.patches.tiny import transformer

DECODER = {
    "vocab_size": 448,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
FLUX2 = {"text_encoder_out_layers": (1,), "max_sequence_length": 16}
QWEN = {"negative_prompt": "blurry and dull", "true_cfg_scale": 2.0}
# Each pipeline's class, transformer, settings, and how many guidance branches hold references.
PIPELINES = {
    "Flux2Pipeline": ("flux2", FLUX2, 1),
    "Flux2KleinPipeline": ("klein", FLUX2, 2),
    "Flux2KleinKVPipeline": ("klein_kv", FLUX2, 1),
    "FluxKontextPipeline": ("kontext", {"max_sequence_length": 16, "max_area": 64 * 64, "_auto_resize": False}, 1),
    "QwenImageEditPipeline": ("qwen", QWEN, 2),
    "QwenImageEditPlusPipeline": ("qwen", QWEN, 2),
    "OmniGenPipeline": ("omnigen", {"max_input_image_size": 128}, 1),
}


def vae(model_class, latent_channels, levels, **more):
    return model_class(
        down_block_types=("DownEncoderBlock2D",) * levels,
        up_block_types=("UpDecoderBlock2D",) * levels,
        block_out_channels=(4,) * levels,
        layers_per_block=1,
        latent_channels=latent_channels,
        norm_num_groups=1,
        **more,
    )


def pipeline(name):
    host = PIPELINES[name][0]
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHECKPOINT / "processor", model_max_length=16)
    parts = {"transformer": transformer(host), "scheduler": diffusers.FlowMatchEulerDiscreteScheduler()}
    parts |= {"tokenizer": tokenizer} | {"qwen": _qwen, "kontext": _kontext, "omnigen": _omnigen}.get(host, _flux2)(
        host, tokenizer
    )
    for part in parts.values():
        if isinstance(part, torch.nn.Module):
            part.eval()
    pipe = getattr(diffusers, name)(**parts)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def _flux2(host, tokenizer):
    tokenizer.chat_template = "{% for message in messages %}{{ message['content'] }}{% endfor %}"
    if host == "flux2":
        vision = {
            "model_type": "pixtral",
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
        }
        config = transformers.Mistral3Config(text_config=DECODER | {"model_type": "mistral"}, vision_config=vision)
        encoder = transformers.Mistral3ForConditionalGeneration(config)
    else:
        encoder = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**DECODER, head_dim=8))
    return {"text_encoder": encoder, "vae": vae(diffusers.AutoencoderKLFlux2, 1, 4)}


def _kontext(host, tokenizer):
    clip = transformers.CLIPTextConfig(**DECODER | {"hidden_size": 32}, bos_token_id=0, eos_token_id=2)
    t5 = transformers.T5Config(vocab_size=448, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    return {
        "text_encoder": transformers.CLIPTextModel(clip),
        "text_encoder_2": transformers.T5EncoderModel(t5),
        "tokenizer_2": tokenizer,
        "vae": vae(diffusers.AutoencoderKL, 1, 4, shift_factor=0.1),
    }


def _qwen(host, tokenizer):
    config = transformers.Qwen2_5_VLConfig.from_pretrained(CHECKPOINT / "mllm")
    config.text_config.hidden_size = config.vision_config.out_hidden_size = 16
    config.text_config.num_attention_heads = 2
    config.text_config.rope_parameters["mrope_section"] = [1, 1, 2]
    scaling = {"latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
    return {
        "text_encoder": transformers.Qwen2_5_VLForConditionalGeneration(config),
        "processor": transformers.Qwen2_5_VLProcessor.from_pretrained(CHECKPOINT / "processor"),
        "vae": diffusers.AutoencoderKLQwenImage(
            base_dim=4, z_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1, **scaling
        ),
    }


def _omnigen(host, tokenizer):
    return {
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(invert_sigmas=True, num_train_timesteps=1),
        "vae": vae(diffusers.AutoencoderKL, 4, 4),
    }
