"""OmniGen2 on current libraries, from the official checkpoint's files."""

PARTS = ("transformer", "vae", "mllm", "scheduler", "processor")
HUB_FILES = [
    "model_index.json",
    "processor/*.txt",
    "processor/*.jinja",
    *(f"{part}/*.json" for part in PARTS),
    *(f"{part}/*.safetensors" for part in ("transformer", "vae", "mllm")),
]
