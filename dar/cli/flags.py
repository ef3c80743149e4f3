"""The flags of the commands that generate, in groups that each give one object."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from dar.cli.values import parse_interval, parse_layers, parse_masks, parse_settings, parse_strength, parse_weighting
from dar.config import Config
from dar.generation.options import LoadOptions, RunOptions, Selection

_DEFAULT = Config()


def flag(help_text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help_text, **more)


Prompt = Annotated[str | None, flag("One picture: what to make.")]
References = Annotated[list[Path] | None, flag("One picture: a reference. Repeat it, in order.")]
DryRun = Annotated[bool, flag("Try two steps, estimate the run, and write nothing.", "--dry-run")]


def _load_options(
    model: Annotated[str, flag("A checkpoint's folder or hub id: OmniGen2, BAGEL or a diffusers pipeline.")],
    device: Annotated[str | None, flag("cpu, cuda, cuda:1, mps, or balanced to spread over all GPUs.")] = None,
    dtype: Annotated[str | None, flag("Default: bfloat16 on a GPU that has it, else float32.")] = None,
    offload: Annotated[str | None, flag("model or group: keep weights on the CPU until they are needed.")] = None,
    quantize: Annotated[str | None, flag("int8 or fp8 weights, through torchao.")] = None,
    attention: Annotated[str | None, flag("One of diffusers' attention backends, such as flash or sage.")] = None,
    compile_blocks: Annotated[bool, flag("Compile the transformer's blocks.", "--compile")] = False,
    upstream: Annotated[Path | None, flag("Run the code in this checkout of OmniGen2 or BAGEL.")] = None,
) -> LoadOptions:
    return LoadOptions(model, upstream, device, dtype, offload, quantize, attention, compile_blocks)


def _run_options(
    seed: Annotated[int, flag("A run derives each case's seed from it.")] = 0,
    settings: Annotated[
        list[str] | None, flag("A model's setting, such as height=768.", "--set", metavar="SETTING=VALUE")
    ] = None,
    no_dar: Annotated[bool, flag("Turn DAR off. Strengths and masks still act.", "--no-dar")] = False,
    gamma: Annotated[float, flag("DAR scales keys by 1 + gamma or 1 - gamma.")] = _DEFAULT.gamma,
    tau_high: Annotated[float, flag("Boost keys that score at least this.")] = _DEFAULT.tau_high,
    tau_low: Annotated[float, flag("Suppress keys that score at most this.")] = _DEFAULT.tau_low,
    queries: Annotated[int, flag("Target rows to sample.")] = _DEFAULT.queries,
    scope: Annotated[str, flag("Normalise scores per_reference or joint.")] = _DEFAULT.scope,
    layers: Annotated[str | None, flag("Layers to act in, such as 0-7,12. Default: all.")] = None,
    interval: Annotated[str, flag("Flow times to act at; 0 is noise.", metavar="START,STOP")] = "0,1",
    backend: Annotated[str, flag("DAR's kernels: auto, triton, torch or reference.")] = _DEFAULT.backend,
    weighting: Annotated[str | None, flag("Your own function from scores to weights.", metavar="FILE.py:NAME")] = None,
    effect: Annotated[str, flag("What a weight does: scale its key, or bias its logit.")] = _DEFAULT.effect,
    strength: Annotated[str | None, flag("How much each reference counts. Default: 1.", metavar="1,2,...")] = None,
    mask: Annotated[
        list[str] | None, flag("A mask for reference N: white keeps, black hides. May be repeated.", metavar="N=FILE")
    ] = None,
    outside: Annotated[float, flag("What is left of the masks' black parts, from 0 to 1.")] = 0.0,
    trace: Annotated[bool, flag("Save what DAR did beside each picture.", "--trace")] = False,
) -> RunOptions:
    where, weigh = (parse_layers(layers), parse_interval(interval)), parse_weighting(weighting)
    config = Config(gamma, tau_high, tau_low, queries, scope, *where, backend, weigh, effect)
    steering = parse_strength(strength), parse_masks(mask or []), outside
    run = RunOptions(None if no_dar else config, parse_settings(settings or []), seed, trace, *steering)
    return run.with_values(vars(config))  # Which refuses DAR's options where DAR is off.


def _selection(
    task: Annotated[list[str] | None, flag("Only this task. May be repeated.")] = None,
    limit: Annotated[int | None, flag("Only the first N cases of each task.", metavar="N")] = None,
    skip_invalid: Annotated[bool, flag("Go on without the cases that have problems.", "--skip-invalid")] = False,
    overwrite: Annotated[bool, flag("Replace pictures that were made in another way.", "--overwrite")] = False,
) -> Selection:
    return Selection(task, limit, skip_invalid, overwrite)


_GROUPS: dict[Any, Callable[..., Any]] = {LoadOptions: _load_options, RunOptions: _run_options, Selection: _selection}


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Typer sees a group's flags in place of each parameter of type `LoadOptions`, `RunOptions` or `Selection`."""
    own = inspect.signature(command).parameters.values()
    groups = {one.name: _GROUPS[one.annotation] for one in own if one.annotation in list(_GROUPS)}
    flags = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @wraps(command)
    def call(**given: Any) -> None:
        built = {name: group(**{one: given.pop(one) for one in flags[name]}) for name, group in groups.items()}
        command(**built, **given)

    spliced = (each for one in own for each in (flags[one.name].values() if one.name in flags else [one]))
    signature = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in spliced])
    call.__signature__ = signature  # type: ignore[attr-defined]
    call.__annotations__ = {name: each.annotation for name, each in signature.parameters.items()}
    return call
