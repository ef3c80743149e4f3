"""The adapter for upstream OmniGen2's own pipeline, from a checkout."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from diffusers import AutoencoderKL
from PIL import Image
from transformers import Qwen2_5_VLForConditionalGeneration, Qwen2_5_VLProcessor

from dar.errors import InputError
from dar.models.adapters import UpstreamAdapter, import_from
from dar.models.arguments import check_text
from dar.models.omnigen2.settings import DEFAULT_SIDE, check_prompt_length
from dar.models.weights import from_pretrained

_REPOSITORY = "VectorSpaceLab/OmniGen2"
_MODULES = {
    "transformer": "omnigen2.models.transformers.transformer_omnigen2",
    "scheduler": "omnigen2.schedulers.scheduling_flow_match_euler_discrete",
    "pipeline": "omnigen2.pipelines.omnigen2.pipeline_omnigen2",
}


class Upstream(UpstreamAdapter):
    def _load(self, folder: Path) -> Any:
        """From its five parts, since its `from_pretrained` would run the checkpoint's own Python files."""
        code, dtype = import_checkout(self.upstream), self.placement.dtype
        try:
            scheduler = code.scheduler.FlowMatchEulerDiscreteScheduler.from_pretrained(folder / "scheduler")
            processor = Qwen2_5_VLProcessor.from_pretrained(folder / "processor")
        except (OSError, ValueError) as error:
            raise InputError(f"{folder}: upstream's classes cannot load this checkpoint: {error}") from error
        pipeline = code.pipeline.OmniGen2Pipeline(
            transformer=from_pretrained(code.transformer.OmniGen2Transformer2DModel, folder / "transformer", dtype),
            vae=from_pretrained(AutoencoderKL, folder / "vae", dtype),
            scheduler=scheduler,
            mllm=from_pretrained(Qwen2_5_VLForConditionalGeneration, folder / "mllm", dtype),
            processor=processor,
        )
        self.placement.apply(pipeline)
        return pipeline

    def _call(self, pipeline: Any, prompt: str, references: list[Image.Image], **arguments: Any) -> Image.Image:
        for text in (prompt, arguments["negative_prompt"] or ""):  # Upstream would cut them.
            ids = pipeline.processor.tokenizer(pipeline._apply_chat_template(check_text(text))).input_ids
            check_prompt_length(text, len(ids), arguments["max_sequence_length"])
        arguments |= {side: arguments[side] or DEFAULT_SIDE for side in ("height", "width")}
        arguments["step_func"] = arguments.pop("callback_on_step_end")
        output = pipeline(prompt=prompt, input_images=references or None, output_type="np", **arguments)
        return self._to_picture(output.images[0])


def import_checkout(checkout: Path) -> SimpleNamespace:
    if not torch.cuda.is_available():  # Otherwise its Triton norm asks for the GPU on import.
        import_from(checkout, _REPOSITORY, {"flags": "omnigen2.utils.import_utils"}).flags._triton_available = False
    return import_from(checkout, _REPOSITORY, _MODULES)
