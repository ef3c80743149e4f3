"""`dar generate`"""

import json
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dar.cli.options import AllowOutsideRefs, Root, is_first_process, warn_of_repeats
from dar.cli.printing import progress_bar, warn
from dar.config import Config
from dar.errors import InputError, bullets, by_cause, printable
from dar.generation.options import LoadOptions, RunOptions, Runs, Selection
from dar.suites import Suite, open_suite

if TYPE_CHECKING:
    from dar.generation.model import Cost, LoadedModel
    from dar.generation.plan import Plan
    from dar.generation.runner import GenerationSummary

_DEFAULT = Config()


def _option(help_text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help_text, **more)


def generate(
    model: Annotated[str, _option("A checkpoint's folder or hub id: OmniGen2, BAGEL or a diffusers pipeline.")],
    prompt: Annotated[str | None, _option("One picture: what to make.")] = None,
    ref: Annotated[list[Path] | None, _option("One picture: a reference. Repeat it, in order.")] = None,
    out: Annotated[Path | None, _option("One picture: the PNG to write.")] = None,
    name: Annotated[str | None, _option("A project: the run's folder under outputs/generations.")] = None,
    root: Root = None,
    task: Annotated[list[str] | None, _option("A project: only this task. May be repeated.")] = None,
    limit: Annotated[int | None, _option("A project: only the first N cases of each task.", min=1, metavar="N")] = None,
    skip_invalid: Annotated[bool, _option("Go on without the cases that have problems.", "--skip-invalid")] = False,
    allow_outside_refs: AllowOutsideRefs = False,
    overwrite: Annotated[bool, _option("Replace pictures that were made in another way.", "--overwrite")] = False,
    dry_run: Annotated[bool, _option("Try two steps, estimate the run, and write nothing.", "--dry-run")] = False,
    seed: Annotated[int, _option("A project derives each case's seed from it.")] = 0,
    settings: Annotated[
        list[str] | None, _option("A model's setting, such as height=768.", "--set", metavar="SETTING=VALUE")
    ] = None,
    no_dar: Annotated[bool, _option("Run the stock model.", "--no-dar")] = False,
    gamma: Annotated[float, _option("DAR's strength.")] = _DEFAULT.gamma,
    tau_high: Annotated[float, _option("Boost keys that score at least this.")] = _DEFAULT.tau_high,
    tau_low: Annotated[float, _option("Suppress keys that score at most this.")] = _DEFAULT.tau_low,
    queries: Annotated[int, _option("Target rows to sample.")] = _DEFAULT.queries,
    scope: Annotated[str, _option("Normalise scores per_reference or joint.")] = _DEFAULT.scope,
    layers: Annotated[str | None, _option("Layers to act in, such as 0-7,12. Default: all.")] = None,
    interval: Annotated[str, _option("Flow times to act at; 0 is noise.", metavar="START,STOP")] = "0,1",
    backend: Annotated[str, _option("DAR's kernels: auto, triton, torch or reference.")] = _DEFAULT.backend,
    trace: Annotated[bool, _option("Save what DAR did beside each picture.", "--trace")] = False,
    device: Annotated[str | None, _option("cpu, cuda, cuda:1, mps, or balanced to spread over all GPUs.")] = None,
    dtype: Annotated[str | None, _option("Default: bfloat16 on a GPU that has it, else float32.")] = None,
    offload: Annotated[str | None, _option("model or group: keep weights on the CPU until they are needed.")] = None,
    quantize: Annotated[str | None, _option("int8 or fp8 weights, through torchao.")] = None,
    attention: Annotated[str | None, _option("One of diffusers' attention backends, such as flash or sage.")] = None,
    compile_blocks: Annotated[bool, _option("Compile the transformer's blocks.", "--compile")] = False,
    upstream: Annotated[Path | None, _option("Run the code in this checkout of OmniGen2 or BAGEL.")] = None,
) -> None:
    """Make one picture (--prompt, --ref, --out) or a MICON-Bench run (--name, --root). DAR is on unless --no-dar."""
    config = Config(gamma, tau_high, tau_low, queries, scope, _layers(layers), _interval(interval), backend)
    if no_dar and config != _DEFAULT:
        raise InputError("--no-dar turns DAR off, so its options would do nothing. Leave out one or the other.")
    load = LoadOptions(model, upstream, device, dtype, offload, quantize, attention, compile_blocks)
    run = RunOptions(None if no_dar else config, _settings(settings or []), seed, trace)
    if prompt is not None and out and not (name or root or task or limit):
        _one_picture(load, run, prompt, ref or [], out, overwrite, dry_run)
    elif name is not None and prompt is None and not (ref or out):
        suite = open_suite(root, allow_outside_refs=allow_outside_refs)
        _runs(load, suite, name, {name: run}, Selection(task, limit, skip_invalid, overwrite), dry_run)
    else:
        raise InputError("Give either --prompt, --ref and --out for one picture, or --name and --root for a project.")


def _one_picture(
    load: LoadOptions, run: RunOptions, prompt: str, references: list[Path], out: Path, overwrite: bool, dry_run: bool
) -> None:
    from dar.generation.model import LoadedModel
    from dar.generation.plan import plan_picture
    from dar.generation.runner import generate_picture

    if run.config and not references:
        warn("There is no --ref, so DAR has nothing to rebalance.")
    model = LoadedModel(load)
    plan = plan_picture(model, run, prompt, references, out, overwrite)
    if dry_run:
        _dry_run(model, plan)
    else:
        summary = generate_picture(model, plan)
        _finish(summary, "Nothing was written." if summary.failed else f"Wrote {out}")


def _runs(load: LoadOptions, suite: Suite, name: str, runs: Runs, selection: Selection, dry_run: bool) -> None:
    folder = suite.project.generation_folder(name)  # A bad name fails before the seconds that importing torch takes.
    if is_first_process():
        for message in suite.warnings(suite.read_cases(selection.tasks)[0]):
            warn(message)

    from dar.generation.model import LoadedModel
    from dar.generation.plan import plan_runs
    from dar.generation.runner import generate_runs

    model = LoadedModel(load)
    if dry_run:
        if is_first_process():
            _dry_run(model, plan_runs(model, suite, runs, selection))
        return
    with progress_bar(name) as progress:
        done = generate_runs(model, suite, runs, selection, progress)
    if done:
        _finish(done, f"{done.generated} generated, {done.kept} already there, {len(done.failed)} failed: {folder}")


def _finish(summary: "GenerationSummary", outcome: str) -> None:
    for backup_dir in summary.backup_dirs:
        print(printable(f"The earlier pictures were moved to {backup_dir}"))
    if summary.skipped:
        warn(bullets(summary.skipped), "Skipped")
    if summary.failed:
        warn(bullets(by_cause(summary.failed.items())), "Failed")
    print(printable(outcome))
    if summary.cost:
        _print_cost(summary.cost)
    if summary.failed:
        raise typer.Exit(1)


def _dry_run(model: "LoadedModel", plan: "Plan") -> None:
    from dar.generation.dry_run import estimate

    if plan.skipped:
        warn(bullets(plan.skipped), "Skipped")
    print(f"Cases to do: {len(plan.jobs)} ({plan.kept} already there)", flush=True)
    if plan.jobs:
        found = estimate(model, plan)
        print(
            f"Tried: two steps of {printable(found.case)}",
            f"Device: {found.device}",
            f"Dtype: {found.dtype}",
            f"Attention kernel: {found.attention}",
            f"DAR backend: {found.backend}",
            f"Load time: {found.cost.load_seconds:.1f} s",
            f"Seconds a step: {found.step_seconds:.3f}",
            f"Peak memory: {_memory(found.cost)}",
            f"Estimated time: {timedelta(seconds=round(found.seconds))} ({found.cost.picture_seconds:.2f} s a picture)",
            f"Estimated disk: {found.disk_bytes / 1e6:,.2f} MB",
            sep="\n",
        )
    print("Dry run: nothing was written.")


def _print_cost(cost: "Cost") -> None:
    print(f"Load time: {cost.load_seconds:.1f} s")
    if cost.picture_seconds is not None:
        print(f"Seconds a picture: {cost.picture_seconds:.2f}")
    print(f"Peak memory: {_memory(cost)}")


def _memory(cost: "Cost") -> str:
    gpu = "" if cost.gpu_bytes is None else f", {cost.gpu_bytes / 1e9:.2f} GB GPU"
    return f"{cost.host_bytes / 1e9:.2f} GB host{gpu}"


def _settings(texts: list[str]) -> dict[str, Any]:
    pairs = [_setting(text) for text in texts]
    warn_of_repeats(f"--set {name}" for name, _ in pairs)
    return dict(pairs)


def _setting(text: str) -> tuple[str, Any]:
    """JSON, Python's spellings and bare lists such as 0,0.8 are read as such; a prompt is always text."""
    name, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"--set takes SETTING=VALUE, as in --set height=768, not {text!r}.")
    name = name.strip().replace("-", "_")
    if "prompt" in name:
        return name, value
    spelled = {"none": "null", "true": "true", "false": "false"}.get(value.lower(), value)
    for candidate in (spelled, f"[{spelled.strip('()')}]"):
        try:
            return name, json.loads(candidate)
        except ValueError:
            continue
    return name, value


def _layers(text: str | None) -> tuple[int, ...] | None:
    if text is None or text == "all":
        return None
    try:
        ranges = [[int(end) for end in part.split("-", 1)] for part in text.split(",")]
        if any(not 0 <= ends[0] <= ends[-1] < 10_000 for ends in ranges):
            raise ValueError
    except ValueError:
        raise InputError(f"--layers takes indices and rising ranges, as in 0-7,12, not {text!r}.") from None
    return tuple(layer for ends in ranges for layer in range(ends[0], ends[-1] + 1))


def _interval(text: str) -> tuple[float, float]:
    try:
        start, stop = map(float, text.strip("()[]").split(","))
    except ValueError:
        raise InputError(f"--interval takes START,STOP, as in 0,0.5, not {text!r}.") from None
    return start, stop
