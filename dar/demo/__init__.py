"""The whole product on a laptop: a miniature OmniGen2, scenes of shapes for it, and a check of its pictures."""

from pathlib import Path

from dar.demo.scenes import SIDE

MINIATURE = Path(__file__).parent / "miniature"
# The miniature was trained at this one size, and never without its prompt and references, which guidance needs.
SETTINGS = {"height": SIDE, "width": SIDE, "num_inference_steps": 8, "text_guidance_scale": 1.0}
