"""The settings of one BAGEL request, under upstream's names. They can be checked without any weights."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field
from pydantic.dataclasses import dataclass

from dar.models.common import check_output_size

Side = Annotated[int, Field(gt=0, multiple_of=16)]


@dataclass(frozen=True, config=ConfigDict(extra="forbid", allow_inf_nan=False))
class Settings:
    """The defaults are those of upstream's image editing. docs/bagel.md explains each setting."""

    height: Side | None = None
    width: Side | None = None
    num_timesteps: Annotated[int, Field(ge=2)] = 50  # One fewer steps, so 1 would decode pure noise.
    timestep_shift: Annotated[float, Field(gt=0)] = 3.0
    cfg_text_scale: Annotated[float, Field(ge=0)] = 4.0
    cfg_img_scale: Annotated[float, Field(ge=0)] = 2.0
    cfg_interval: tuple[float, float] = (0.0, 1.0)
    cfg_renorm_type: Literal["global", "channel", "text_channel"] = "text_channel"
    cfg_renorm_min: Annotated[float, Field(ge=0, le=1)] = 0.0
    think: bool = False
    max_think_token_n: Annotated[int, Field(ge=1)] = 1024
    do_sample: bool = False
    text_temperature: Annotated[float, Field(gt=0)] = 0.3
    vae_min_size: Annotated[int, Field(gt=0)] = 512
    vit_min_size: Annotated[int, Field(gt=0)] = 224

    def __post_init__(self) -> None:
        if (self.height is None) != (self.width is None):
            raise ValueError("give both height and width, or neither to take the size of the last reference")
        check_output_size(self.height or 0, self.width or 0)
        if not 0 <= self.cfg_interval[0] <= self.cfg_interval[1] <= 1:
            raise ValueError(f"cfg_interval must be (low, high) with 0 <= low <= high <= 1, not {self.cfg_interval}")
