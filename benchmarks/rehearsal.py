"""A user's first run at the real model size: each generation script, with DAR, on two photographs.

python -m benchmarks.rehearsal                  # 1024 px on a GPU; 256 px and two steps on a CPU
python -m benchmarks.rehearsal --model FOLDER   # real weights

Without --model, each checkpoint is written with random weights and removed afterwards. That takes 30 GB of disk.
OmniGen2 runs in bfloat16, and BAGEL with --quantize int8 as well.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

from benchmarks import checkpoints, harness, photos
from benchmarks.harness import Row
from dar.models.checkpoints import identify

_ROOT = Path(__file__).parents[1]
_DISK_BYTES = 31e9


def flags_for(model: str, size: int, steps: int) -> list[str]:
    if model == "omnigen2":
        flags, settings = [], {"num_inference_steps": steps}
    else:
        flags, settings = ["--quantize=int8"], {"num_timesteps": steps + 1, "vae_min_size": min(size, 512)}
    return flags + [f"--set={name}={value}" for name, value in (settings | {"height": size, "width": size}).items()]


def run_script(model: str, arguments: list[str]) -> dict[str, str]:
    """The lines of the form "Name: value" that the script prints."""
    command = [sys.executable, str(_ROOT / "scripts" / f"generate_{model}.py"), *arguments]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"{done.stdout}The script for {model} ended with status {done.returncode}.")
    return dict(re.findall(r"^([\w ]+): (.+)$", done.stdout, re.MULTILINE))


def rehearse(model: str, options: argparse.Namespace, scratch: Path) -> Row:
    gpu = options.device.type == "cuda"
    size, steps = options.size or (1024 if gpu else 256), options.steps or (10 if gpu else 2)
    if not options.model:
        if shutil.disk_usage(scratch).free < _DISK_BYTES:
            raise SystemExit(
                f"{scratch.parent} has under {_DISK_BYTES / 1e9:.0f} GB free. Name another with --scratch."
            )
        checkpoints.WRITERS[model](scratch / "checkpoint")
    arguments = [f"--model={options.model or scratch / 'checkpoint'}", f"--device={options.device}", "--dtype=bfloat16"]
    arguments += [f"--prompt={photos.PROMPT}", f"--out={scratch / 'picture.png'}", *flags_for(model, size, steps)]
    arguments += ["--backend=triton"] if gpu else []  # Which fails where the default would fall back.
    for name, picture in photos.squares(size).items():
        picture.save(scratch / name)
        arguments.append(f"--ref={scratch / name}")

    tried, made = run_script(model, [*arguments, "--dry-run"]), run_script(model, arguments)
    with Image.open(scratch / "picture.png") as picture:
        if picture.size != (size, size) or len(picture.getcolors(size * size)) == 1:
            raise SystemExit(f"{model} made a blank picture, or one of the wrong size: {picture.size}.")
    options.out.mkdir(parents=True, exist_ok=True)
    shutil.copy(scratch / "picture.png", options.out / f"rehearsal-{model}.png")
    return (
        {"model": model, "size": size, "steps": steps}
        | {name: tried[name] for name in ("Attention kernel", "DAR backend", "Seconds a step", "Estimated time")}
        | {name: made[name] for name in ("Load time", "Seconds a picture", "Peak memory")}
    )


def main(arguments: list[str] | None = None) -> None:
    parser = harness.parser(__doc__, timed=False)
    parser.add_argument("--model", help="a checkpoint's folder or hub id, for real weights")
    parser.add_argument("--steps", type=int, help="default: 10 on a GPU, 2 on a CPU")
    parser.add_argument("--scratch", type=Path, help="where to write the random weights; default: the temporary folder")
    options = parser.parse_args(arguments)
    options.dtype = "bfloat16"
    rows = []
    for model in [identify(options.model).lower()] if options.model else harness.models(options):
        with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
            rows.append(rehearse(model, options, Path(scratch)))
    harness.report("rehearsal", rows, options)


if __name__ == "__main__":
    main()
