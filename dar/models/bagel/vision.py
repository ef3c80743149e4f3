"""The SigLIP encoder that turns a reference into the tokens BAGEL understands it by."""

from typing import ClassVar

from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.models.siglip.modeling_siglip import SiglipEncoder, SiglipVisionConfig

from dar.models.bagel.grid import Grid, PositionTable, to_patches


class BagelVision(ModelMixin, ConfigMixin):
    """transformers' encoder, between an embedding that takes any aspect ratio and the connector to the LM."""

    _no_split_modules: ClassVar[list[str]] = ["SiglipEncoderLayer"]

    @register_to_config
    def __init__(
        self,
        hidden_size: int = 1152,
        intermediate_size: int = 4304,
        num_hidden_layers: int = 26,
        num_attention_heads: int = 16,
        patch_size: int = 14,
        layer_norm_eps: float = 1e-6,
        hidden_act: str = "gelu_pytorch_tanh",
        grid_side: int = 70,
        output_size: int = 3584,
    ) -> None:
        super().__init__()
        encoder = SiglipVisionConfig(
            hidden_size=hidden_size,
            intermediate_size=intermediate_size,
            num_hidden_layers=num_hidden_layers,
            num_attention_heads=num_attention_heads,
            layer_norm_eps=layer_norm_eps,
            hidden_act=hidden_act,
            attn_implementation="sdpa",
        )
        self.patch_embedding = nn.Linear(3 * patch_size**2, hidden_size)
        self.position_embedding = PositionTable(grid_side, hidden_size)
        self.encoder = SiglipEncoder(encoder)
        self.post_layernorm = nn.LayerNorm(hidden_size, layer_norm_eps)
        self.fc1 = nn.Linear(hidden_size, output_size)
        self.fc2 = nn.Linear(output_size, output_size)
        self.vit_pos_embed = PositionTable(grid_side, output_size)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Grid]:
        """(3, height, width) -> (patches, output_size) and the patches' grid."""
        patches, grid = to_patches(pixels.to(self.post_layernorm.weight.dtype), self.config.patch_size)
        hidden = self.position_embedding(self.patch_embedding(patches), grid)
        features = self.post_layernorm(self.encoder(hidden[None])[0][0])
        return self.vit_pos_embed(self.fc2(F.gelu(self.fc1(features), approximate="tanh")), grid), grid
