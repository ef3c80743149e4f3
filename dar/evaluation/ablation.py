"""Many runs as one table: a row for each variant, with its seeds pooled and its difference from its baseline."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dar.errors import InputError
from dar.evaluation.comparison import FEW_CASES, Difference, paired_difference, shared_cases, stale_warnings, unlike
from dar.evaluation.confounds import confounds
from dar.evaluation.setups import STEERING, Options, comparable, distinct_values, options_of, options_text, values_text
from dar.evaluation.storage import RunResults, load_judged, load_results
from dar.suites import CaseKey, Suite
from dar.suites.base import mean
from dar.suites.sweeps import Sweep, run_names
from dar.text import counted

NO_DAR = "no DAR"
FEW_CASES_NOTE = f"With fewer than {FEW_CASES} cases, intervals are too narrow to tell a difference from noise."


@dataclass(eq=False)
class Variant:
    """Runs that differ in their seed alone."""

    label: str
    options: dict[str, Any]  # Its values of the options that differ between variants.
    runs: list[RunResults]
    seeds: list[int | None]
    baseline: "Variant | None" = None  # None for a baseline.
    case_scores: list[float] = field(default_factory=list)  # Each the mean over the seeds.
    difference: Difference | None = None

    @property
    def score(self) -> float:
        return mean(self.case_scores)


@dataclass(frozen=True)
class Ablation:
    options: list[str]  # The ones that differ.
    variants: list[Variant]  # Each baseline, and then the variants that are held against it.
    cases: int
    notes: list[str]  # What a reader of the table must know.
    warnings: list[str]


def compare_variants(suite: Suite, names: Sequence[str], *, pool_seeds: bool = True) -> Ablation:
    """`names` is one sweep, or runs of which the first is the baseline."""
    sweep = Sweep.find(suite.project, names[0]) if len(names) == 1 else None
    if sweep:
        variants, warnings = _of_sweep(suite, sweep)
    else:
        named = [load_judged(suite, name) for name in run_names(suite.project, names)]
        variants, warnings = _of_runs(named, pool_seeds), []
    runs = [run for variant in variants for run in variant.runs]
    shared = shared_cases(runs)
    unpaired = []
    for variant in variants:
        scored = [run.scored() for run in variant.runs]
        variant.case_scores = [mean([results[key].overall or 0.0 for results in scored]) for key in shared]
        if baseline := variant.baseline:
            variant.difference = paired_difference(baseline.case_scores, variant.case_scores)
            unpaired += _unpaired(suite, baseline, variant, shared)
    options = list(dict.fromkeys(name for variant in variants for name in variant.options))
    options = [name for name in sweep.vary if name in options] if sweep else options
    notes = _notes(variants, len(shared)) + unpaired
    return Ablation(options, variants, len(shared), notes, warnings + _warnings(suite, runs, shared))


def _of_sweep(suite: Suite, sweep: Sweep) -> tuple[list[Variant], list[str]]:
    results = {run.name: load_results(suite, run.name) for run in sweep.runs}
    unjudged = [name for name, run in results.items() if not run.scored()]
    by_values: dict[str, Variant] = {}
    by_run: dict[str, Variant] = {}
    for run in sorted(sweep.runs, key=lambda run: run.baseline is not None):
        if run.name in unjudged or run.baseline in unjudged:
            continue
        values = {name: run.values[name] for name in sweep.vary if name in run.values}
        label = variant_label(values, dar=run.baseline is not None)
        new = Variant(label, values, [], [], by_run[run.baseline] if run.baseline else None)
        variant = by_run[run.name] = by_values.setdefault(f"{label} {values}", new)
        variant.runs.append(results[run.name])
        variant.seeds.append(run.seed)
    found = list(by_values.values())
    if not any(variant.baseline for variant in found):
        raise InputError(
            f"The sweep {sweep.name} has no results to compare. Run `dar evaluate {sweep.name}` first, "
            "with the same --root and --cases."
        )
    baselines = [variant for variant in found if not variant.baseline]
    variants = [each for base in baselines for each in found if each is base or each.baseline is base]
    warning = f"{counted(len(unjudged), 'run')} of the sweep without a score, left out: {', '.join(unjudged)}."
    return variants, [warning] if unjudged else []


def _of_runs(runs: Sequence[RunResults], pool_seeds: bool) -> list[Variant]:
    """Goes by what the results say was run. Runs that do not say stay apart, under their names."""
    shared = set(shared_cases(runs))
    groups: list[tuple[Options, Variant]] = []
    every = comparable([options_of(each.setup for each in run.results if each.key in shared) for run in runs])
    for run, options in zip(runs, every, strict=True):
        seed = options.pop("seed", [None])[0]
        alike = (each for others, each in groups if options and _identity(others) == _identity(options))
        variant = next((each for each in alike if pool_seeds and seed not in each.seeds), None)
        if variant is None:
            variant = Variant(run.label, {}, [], [], baseline=groups[0][1] if groups else None)
            groups.append((options, variant))
        variant.runs.append(run)
        variant.seeds.append(seed)
    if len(groups) < 2:
        raise InputError("There is nothing to compare: give a baseline and a run that differs in more than its seed.")
    _label_by_differences([(options, variant) for options, variant in groups if options])
    variants = [variant for _, variant in groups]
    counts = Counter(variant.label for variant in variants)
    for variant in variants:
        variant.label += f" ({variant.runs[0].label})" * (counts[variant.label] > 1)
    return variants


def _label_by_differences(groups: list[tuple[Options, Variant]]) -> None:
    seen = distinct_values(_identity(options) for options, _ in groups)
    for name in filter(seen.__contains__, STEERING):
        seen[name] += [None] * any(name not in options for options, _ in groups)
    differing = [name for name, values in seen.items() if len(values) > 1 and name != "dar"]
    for options, variant in groups:
        for name in filter(options.__contains__, differing):
            values = [Path(str(each)).name for each in options[name]] if name == "model" else options[name]
            variant.options[name] = values[0] if len(values) == 1 else values_text(name, values)
        variant.label = variant_label(variant.options, dar=any(options["dar"]))


def variant_label(options: dict[str, Any], dar: bool) -> str:
    text = options_text(options)
    return (text or "DAR") if dar else ", ".join(filter(None, [NO_DAR, text]))


def _identity(options: Options) -> Options:
    """A model is known by its content, wherever it lies."""
    identity = dict(options)
    if options:
        identity["model"] = identity.pop("model_fingerprint")
    return identity


def _unpaired(suite: Suite, baseline: Variant, variant: Variant, shared: list[CaseKey]) -> list[str]:
    """What else than DAR's options could explain a variant's difference."""
    notes = []
    if set(variant.seeds) != set(baseline.seeds) and None not in (*variant.seeds, *baseline.seeds):
        seeds = [", ".join(map(str, each.seeds)) for each in (variant, baseline)]
        notes.append(f"{variant.label} has other seeds ({seeds[0]}) than its baseline ({seeds[1]}).")
    run = variant.runs[0]
    partner = baseline.runs[baseline.seeds.index(variant.seeds[0]) if variant.seeds[0] in baseline.seeds else 0]
    scored = run.scored()
    return notes + list(confounds(suite.project, [partner, run], [scored[key] for key in shared]).values())


def _notes(variants: list[Variant], cases: int) -> list[str]:
    pooled = any(len(variant.runs) > 1 for variant in variants)
    notes = [
        f"Differences are from the baseline above, over the same {counted(cases, 'case')}"
        f"{', each averaged over its seeds' * pooled}. Intervals come from resampling the cases."
    ]
    if cases < FEW_CASES:
        notes.append(FEW_CASES_NOTE)
    if (count := sum(variant.baseline is not None for variant in variants)) > 1:
        notes.append(
            f"The best of {count} variants is flattered by the choice, and the intervals do not allow for that. "
            "Confirm it on new cases or seeds."
        )
    return notes


def _warnings(suite: Suite, runs: list[RunResults], shared: list[CaseKey]) -> list[str]:
    """Each kind of warning once, however many runs it concerns."""
    warnings = stale_warnings(suite, runs)
    judged = {result.key for run in runs for result in run.results if result.status != "missing"}
    if left_out := len(judged) - len(shared):
        lacking = ", ".join(run.label for run in runs if len(run.scored()) < len(judged))
        warnings.append(f"The table leaves out {counted(left_out, 'case')} that failed or are missing in: {lacking}.")
    by_kind: dict[str, list[str]] = {}
    for run in runs[1:]:
        for kind, warning in unlike(runs[0], run, shared).items():
            by_kind.setdefault(kind, []).append(warning)
    for first, *rest in by_kind.values():
        warnings.append(first + f" Likewise {counted(len(rest), 'other run')}." * bool(rest))
    return warnings
