import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.numpy import load_file, save_file
from torch.nn import functional as F

import dar
from tests.models.omnigen2.golden import Case, load
from tests.support import DATA, host_reads, oracle, pixels


class Attention(torch.nn.Module):
    def forward(self, query, key):
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (query[:, :1], key, key)))


class Model(torch.nn.Module):
    """Takes its queries, keys and layout as arguments."""

    def __init__(self, layers=1):
        super().__init__()
        self.layers = torch.nn.ModuleList(Attention() for _ in range(layers))

    def forward(self, query, key, layout, time=0.0):
        return [layer(query, key) for layer in self.layers]


dar.register_host(Model, attention=lambda m: m.layers, layout=lambda m, a: a["layout"], time=lambda m, a: a["time"])


def traced(key, spans, **options):
    model = Model()
    with dar.apply(model, **options) as handle, handle.trace() as trace:
        model(torch.ones(1, 1, 1, key.shape[-1]), key, dar.Layout((0, 1), spans))
    return trace


@pytest.fixture(scope="module")
def golden():
    pipe, case = load(), Case("two_refs")
    with dar.apply(pipe) as handle:
        untraced = case.run(pipe)
        with handle.trace() as trace:
            assert torch.equal(case.run(pipe), untraced)
    return trace


def test_masses_shares_and_maps_match_the_golden_trace(golden):
    stored = load_file(Case("two_refs").folder / "dar_trace_per_reference.safetensors")
    assert len(golden.records) == len(stored) == 4 * 2 * 3 * 2
    for record in golden.records:
        name = f"call{3 * record['step'] + record['branch']}.layer{record['layer']}.row0"
        scores, weights = (np.split(stored[f"{name}.{what}"], [24])[record["image"]] for what in ("r", "weights"))
        assert record["mass_before"] == pytest.approx(scores.sum() / (64 * 6), rel=1e-4)
        assert (record["boosted"], record["suppressed"]) == pytest.approx(
            ((weights > 1.01).mean(), (weights < 0.99).mean())
        )
    mean = np.mean([value for name, value in stored.items() if name.endswith("weights")], axis=0)
    np.testing.assert_allclose(golden.maps[1].weight, mean[24:].reshape(5, 3), atol=1e-6)


def test_mass_after_is_that_of_the_scaled_keys_and_a_pictures_spans_add_up():
    key = torch.randn(1, 30, 1, 8, generator=torch.Generator().manual_seed(0))
    spans, query = [(0, 12), (12, 20), (20, 30)], torch.ones(1, 1, 8)
    records = traced(key, [dar.Span(*span, image) for span, image in zip(spans, (0, 0, 1), strict=True)]).records
    scaled, before, _, weights = oracle(query, key[0], (0, 1), spans)
    after = oracle(query, scaled, (0, 1), spans)[1]
    assert records["mass_before"] == pytest.approx([before[:20].sum(), before[20:].sum()], rel=1e-5)
    assert records["mass_after"] == pytest.approx([after[:20].sum(), after[20:].sum()], rel=1e-5)
    assert records["suppressed"][0] == pytest.approx((weights[:20] < 1).mean())


def test_heat_lands_on_the_right_pixels_of_a_wide_reference():
    key = torch.zeros(1, 21, 1, 4)
    key[0, 2 * 7 + 5] = 3  # Row 2, column 5.
    trace, grey = traced(key, [dar.Span(0, 21, grid=(3, 7))]), Image.new("RGB", (112, 48), "grey")
    brightness = pixels(trace.overlays([grey])[0]).sum(-1)
    y, x = np.unravel_index(brightness.argmax(), brightness.shape)
    assert (brightness.shape, y // 16, x // 16) == ((48, 112), 2, 5)

    figure = trace.plot_heat([grey])
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    drawn = np.asarray(FigureCanvasAgg(figure).print_to_buffer() and figure.canvas.buffer_rgba())[::-1, :, :3].sum(-1)
    cells = [(row, column) for row in range(3) for column in range(7)]
    places = figure.axes[1].transData.transform([(16 * column + 8, 16 * row + 8) for row, column in cells]).astype(int)
    assert cells[drawn[places[:, 1], places[:, 0]].argmax()] == (2, 5)


def test_a_pipelines_grid_is_that_of_its_picture():
    """With the model's positions switched off, the one odd patch of a picture gets the one odd score."""
    pipe, latents = load(), torch.zeros(16, 6, 14)
    latents[:, 4:6, 10:12] = 3
    pipe.transformer.register_to_config(axes_dim_rope=(12, 0, 0))
    with dar.apply(pipe) as handle, handle.trace() as trace:
        pipe.transformer(
            torch.ones(1, 16, 4, 4), torch.zeros(1), torch.ones(1, 3, 48), ref_image_hidden_states=[[latents]]
        )
    score = trace.maps[0].score
    assert np.unravel_index(abs(score - np.median(score)).argmax(), score.shape) == (2, 5)


def test_table_and_mass_plot_keep_branches_apart(golden):
    rows = [line.split()[:3] for line in str(golden).splitlines()[2:]]
    assert rows == [["0", "0", "0"], ["0", "0", "1"], ["1", "0", "0"], ["1", "0", "1"]]
    axes = golden.plot_mass().axes
    assert [axis.get_title() for axis in axes] == ["branch 0", "branch 1"]
    assert axes[1].lines[0].get_ydata() + axes[1].lines[2].get_ydata() == pytest.approx(np.ones(4), abs=1e-5)


def test_a_saved_trace_opens_whole_without_torch(golden, tmp_path):
    golden.save(tmp_path / "trace")
    loaded = dar.Trace.load(tmp_path / "trace")
    assert np.array_equal(loaded.records, golden.records)
    assert all(
        np.array_equal(a.score, b.score) and a.image == b.image for a, b in zip(loaded.maps, golden.maps, strict=True)
    )
    code = (
        "import sys, dar; t = dar.Trace.load(sys.argv[1]); t.plot_mass(); print(t); assert 'torch' not in sys.modules"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path / "trace"], text=True).strip() == str(golden)


def test_version_1_as_written_stays_readable_and_other_files_are_refused(tmp_path):
    path, header = tmp_path / "trace", {"format": "dar-trace", "version": "1", "maps": "[[0, 0]]"}
    tensors = {f"records.{name}": np.zeros(1, np.int32) for name in ("step", "branch", "row", "layer", "image")}
    shares = ("time", "mass_before", "mass_after", "boosted", "suppressed")
    tensors |= {f"records.{name}": np.float32([n / 8]) for n, name in enumerate(shares)}
    save_file(tensors | {"maps.0": np.float32([[[0.25, 0.75]], [[1, 1.5]]])}, path, header)
    trace = dar.Trace.load(path)
    assert trace.records.tolist() == [(0, 0, 0, 0, 0, 0, 0.125, 0.25, 0.375, 0.5)]
    assert (trace.maps[0].score.tolist(), trace.maps[0].weight.tolist()) == ([[0.25, 0.75]], [[1, 1.5]])
    for changed, message in (
        (header | {"version": "2"}, "newer dar"),
        ({}, "not a DAR trace"),
        (header, "cannot be read"),
    ):
        save_file(tensors, path, changed)
        with pytest.raises(dar.DARError, match=message):
            dar.Trace.load(path)


def test_nothing_is_read_until_the_trace_is_and_a_long_run_stays_small():
    model, key = Model(layers=8), torch.randn(1, 20_480, 1, 2)
    layout = dar.Layout((0, 1), [(4096 * index, 4096 * (index + 1)) for index in range(5)])
    with dar.apply(model) as handle, handle.trace() as trace:
        with host_reads() as reads:
            model(key, key, layout, torch.zeros(1))
        with torch.profiler.profile(profile_memory=True) as profile:
            model(key, key, layout, torch.ones(1))
            before_more = len(trace.records)
            model(key, key, layout, torch.ones(1))
    assert reads == [] and (before_more, len(trace.records)) == (80, 120)
    kept = sum(event.self_cpu_memory_usage for event in profile.events()) - 2 * 20_480 * 4  # Less the running sums.
    assert kept / 16 * (150 * 32) < 100e6


def test_an_empty_trace_warns_and_wrong_references_are_refused(golden):
    with dar.apply(Model()) as handle, pytest.warns(UserWarning, match="empty"), handle.trace() as trace:
        pass
    assert "nothing was rebalanced" in str(trace)
    with pytest.raises(dar.DARError, match="2 references, but 1"):
        golden.overlays([Image.new("RGB", (8, 8))])


def test_a_trace_follows_its_model_through_another_apply():
    model, key, layout = Model(), torch.randn(1, 9, 1, 4), dar.Layout((0, 1), [(0, 9)])
    with dar.apply(model, gamma=0).trace() as trace:
        model(key, key, layout)
        second = dar.apply(model, gamma=0.5)
        model(key, key, layout, 0.5)
        with pytest.raises(dar.DARError, match="already being traced"), second.trace():
            pass
    model(key, key, layout)
    assert (trace.records["suppressed"] > 0).tolist() == [False, True]


def test_traces_closed_in_the_order_opened_each_record_their_own_block():
    models, key, layout = (Model(), Model()), torch.randn(1, 9, 1, 4), dar.Layout((0, 1), [(0, 9)])
    blocks = [dar.apply(model).trace() for model in models]
    traces = [block.__enter__() for block in blocks]
    for block in (*blocks, None):
        for model in models:
            model(key, key, layout)
        if block:
            block.__exit__(None, None, None)
    assert [len(trace.records) for trace in traces] == [1, 2]


def test_a_trace_saved_by_the_first_release_opens_whole(golden):
    stored = dar.Trace.load(DATA / "traces" / "version_1.trace.safetensors")
    for name in stored.records.dtype.names:
        np.testing.assert_allclose(stored.records[name], golden.records[name], atol=1e-4, err_msg=name)
    for old, new in zip(stored.maps, golden.maps, strict=True):
        np.testing.assert_allclose([old.score, old.weight], [new.score, new.weight], atol=1e-4)
