"""What version 0.1.0 made public. Programs rely on it, so these lists may grow and never change."""

import dataclasses
import inspect
import operator
from importlib import import_module
from pathlib import Path

import pytest
import typer

import dar
from dar.cli import app
from tests.support import DATA, ROOT

SIGNATURES = {
    "apply": "model, config=None, **options",
    "remove": "model",
    "load": "folder_or_hub_id, device=None, dtype=None, *, offload=None, quantize=None",
    "rebalance": "query, key, layout, config=None, *, scale=None, layer=None, time=None",
    "register_host": "model_class, *, attention, layout, time=None",
    "Config": "gamma=0.15, tau_high=0.7, tau_low=0.3, queries=64, scope='per_reference', layers=None, "
    "interval=(0.0, 1.0), backend='auto'",
    "Layout": "target, references=()",
    "Span": "start, stop, image=None, grid=None",
    "OmniGen2Processor": "transformer, layer, config=None, **options",
    "Handle.remove": "self",
    "Handle.trace": "self",
    "Handle.__enter__": "self",
    "Trace.load": "path",
    "Trace.save": "self, path",
    "Trace.overlays": "self, references, *, row=0",
    "Trace.plot_heat": "self, references, *, row=0",
    "Trace.plot_mass": "self",
}
# Each model's own keywords, for four steps, and the timesteps that its callback got: OmniGen2's rise and BAGEL's fall.
CALLS = {
    "omnigen2": (
        {"num_inference_steps": 4, "num_images_per_prompt": 1, "latents": None, "reference_noise": None},
        [0, 10 / 13, 10 / 11, 30 / 31],
    ),
    "bagel": ({"num_timesteps": 5, "inputs": None}, [1, 0.9, 0.75, 0.5]),
}
MEMBERS = {
    "omnigen2": "compile_blocks load_lora_weights enable_model_cpu_offload transformer.set_attention_backend",
    "bagel": "compile_blocks transformer.set_attention_backend",
}
SETTINGS = {
    "omnigen2": {
        "height": None,
        "width": None,
        "num_inference_steps": 50,
        "text_guidance_scale": 5,
        "image_guidance_scale": 2,
        "cfg_range": (0, 1),
        "max_pixels": 1024**2,
        "max_input_image_side_length": 1024,
        "align_res": True,
        "max_sequence_length": 1024,
        "negative_prompt": "(((deformed))), blurry, over saturation, bad anatomy, disfigured, poorly drawn face, "
        "mutation, mutated, (extra_limb), (ugly), (poorly drawn hands), fused fingers, messy drawing, broken legs "
        "censor, censored, censor_bar",
    },
    "bagel": {
        "height": None,
        "width": None,
        "num_timesteps": 50,
        "timestep_shift": 3,
        "cfg_text_scale": 4,
        "cfg_img_scale": 2,
        "cfg_interval": (0, 1),
        "cfg_renorm_type": "text_channel",
        "cfg_renorm_min": 0,
        "think": False,
        "max_think_token_n": 1024,
        "do_sample": False,
        "text_temperature": 0.3,
        "vae_min_size": 512,
        "vit_min_size": 224,
    },
}
# Each command with all of its arguments and flags.
COMMAND_LINES = [
    "demo --out d",
    "generate --model m --prompt p --ref a --ref b --out o --name n --root r --task a --task b --limit 1 "
    "--skip-invalid --allow-outside-refs --overwrite --seed 1 --set a=1 --set b=2 --no-dar --gamma 0.1 --tau-high 0.8 "
    "--tau-low 0.2 --queries 8 --scope joint --layers 0-1 --interval 0,0.5 --backend torch --trace --device cpu "
    "--dtype float32 --offload model --quantize int8 --attention flash --compile --upstream u",
    "evaluate n --all --root r --task a --task b --judge j --concurrency 2 --timeout 1.5 --fresh --from-run f "
    "--allow-outside-refs",
    *(f"compare a b --root r --format {name}" for name in ("table", "markdown", "latex", "csv")),
    "report a b c --root r --out o --allow-outside-refs",
]
FLAG_DEFAULTS = {
    "demo": {"--out": Path("dar-demo")},
    "generate": {
        "--seed": 0,
        "--gamma": 0.15,
        "--tau-high": 0.7,
        "--tau-low": 0.3,
        "--queries": 64,
        "--scope": "per_reference",
        "--interval": "0,1",
        "--backend": "auto",
    },
    "compare": {"--format": "table"},
    "report": {"--out": Path("report.html")},
}


def assert_still_accepts(function, released):
    """Parameters may be added, after the others and with a default."""
    now = inspect.signature(function).parameters
    then = inspect.signature(eval(f"lambda {released}: None")).parameters
    for place, (name, old) in enumerate(then.items()):
        if old.kind is old.VAR_KEYWORD:
            assert any(each.kind is old.kind for each in now.values())
        else:
            assert now[name].default == old.default or old.default is old.empty, name
            assert old.kind is old.KEYWORD_ONLY or (list(now).index(name), now[name].kind) == (place, old.kind), name
    added = [each for name, each in now.items() if name not in then and each.kind is not each.VAR_KEYWORD]
    assert all(each.default is not each.empty for each in added)


@pytest.mark.parametrize("name", SIGNATURES)
def test_functions_and_classes(name):
    assert name.partition(".")[0] in dar.__all__
    assert_still_accepts(operator.attrgetter(name)(dar), SIGNATURES[name])


def test_attributes_errors_and_scripts():
    assert all(operator.attrgetter("Handle.calls", "Handle.config", "Trace.records", "Trace.maps")(dar))
    with pytest.raises(dar.DARError) as raised:
        dar.Config(gamma=2)
    assert isinstance(raised.value, ValueError)
    with pytest.raises(dataclasses.FrozenInstanceError):
        dar.Config().gamma = 0
    for script in ("generate_omnigen2.py", "generate_bagel.py", "run_evaluation.sh", "../dar/__main__.py"):
        assert (ROOT / "scripts" / script).is_file()


@pytest.mark.parametrize("model", CALLS)
def test_built_in_pipelines(model):
    pipe = dar.load(DATA / model / "checkpoint", "cpu")
    assert_still_accepts(
        pipe.__call__, "prompt, image=None, *, generator=None, output_type='pil', callback_on_step_end=None, **settings"
    )
    assert all(callable(operator.attrgetter(name)(pipe)) for name in MEMBERS[model].split())
    defaults = import_module(f"dar.models.{model}.settings").Settings()
    assert {name: getattr(defaults, name) for name in SETTINGS[model]} == SETTINGS[model]

    (keywords, timesteps), seen = CALLS[model], []

    def callback(pipeline, step, timestep, state):
        seen.append((step, float(timestep)))
        return {"latents": state["latents"] * 0} if pipeline is pipe else None

    output = pipe("a cat", height=32, width=32, output_type="latent", callback_on_step_end=callback, **keywords)
    assert dict(seen) == pytest.approx(dict(enumerate(timesteps)))
    assert not output.images.any()


@pytest.mark.parametrize("line", COMMAND_LINES, ids=lambda line: line.split()[0])
def test_commands(line):
    name, *arguments = line.split()
    command = typer.main.get_command(app).commands[name]
    assert command.make_context(name, arguments.copy()).args == []
    defaults = {flag: each.default for each in command.params for flag in each.opts if flag in arguments}
    assert {flag: default for flag, default in defaults.items() if default} == {
        flag: default for flag, default in FLAG_DEFAULTS.get(name, {}).items() if default
    }
