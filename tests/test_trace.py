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
    rows = [line.split() for line in str(golden).splitlines()[2:]]
    assert [row[:3] for row in rows] == [[b, "0", part] for b in "01" for part in ("image", "image", "text", "target")]
    assert rows[5][3:6] == ["2", *(f"{share:.1%}" for share in golden.shares(branch=1)["image 2"])]
    axes = golden.plot_mass().axes
    assert [axis.get_title() for axis in axes] == ["branch 0", "branch 1"]
    assert axes[1].lines[0].get_ydata() + axes[1].lines[2].get_ydata() == pytest.approx(np.ones(4), abs=1e-5)


def test_a_saved_trace_opens_whole_without_torch(golden, tmp_path):
    golden.save(tmp_path / "trace")
    loaded = dar.Trace.load(tmp_path / "trace")
    assert np.array_equal(loaded.records, golden.records)
    np.testing.assert_equal(*([vars(one) for one in (*each.maps, *each.layer_maps)] for each in (loaded, golden)))
    code = (  # A notebook shows what `_repr_png_` gives.
        "import sys, dar; t = dar.Trace.load(sys.argv[1]); assert t.plot_shares()._repr_png_()[1:4] == b'PNG'; "
        "print(t); assert not {'torch', 'matplotlib.pyplot'} & set(sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path / "trace"], text=True).strip() == str(golden)


def test_version_1_as_written_stays_readable_and_other_files_are_refused(tmp_path):
    path, header = tmp_path / "trace", {"format": "dar-trace", "version": "1", "maps": "[[0, 0]]"}
    tensors = {f"records.{name}": np.zeros(1, np.int32) for name in ("step", "branch", "row", "layer", "image")}
    shares = ("time", "mass_before", "mass_after", "boosted", "suppressed")
    tensors |= {f"records.{name}": np.float32([n / 8]) for n, name in enumerate(shares)}
    save_file(tensors | {"maps.0": np.float32([[[0.25, 0.75]], [[1, 1.5]]])}, path, header)
    trace = dar.Trace.load(path)
    np.testing.assert_equal(trace.records.tolist(), [(0, 0, 0, 0, 0, 0, 0.125, 0.25, 0.375, 0.5, *[np.nan] * 6)])
    assert (trace.maps[0].score.tolist(), trace.maps[0].weight.tolist()) == ([[0.25, 0.75]], [[1, 1.5]])
    for changed, message in (
        (header | {"version": "3"}, "newer dar"),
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
    running_sums = sum(3 * one.score.nbytes for one in trace.layer_maps) / 8  # For each layer.
    kept = (sum(event.self_cpu_memory_usage for event in profile.events()) - 8 * running_sums) / 16  # For each call.
    assert kept > 0 and 32 * (running_sums + 150 * kept) < 100e6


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


@pytest.mark.parametrize("version", [1, 2])
def test_a_trace_of_each_version_opens_whole_and_can_be_saved_again(golden, version, tmp_path):
    dar.Trace.load(DATA / "traces" / f"version_{version}.trace.safetensors").save(tmp_path / "again")
    stored = dar.Trace.load(tmp_path / "again")
    for place, name in enumerate(stored.records.dtype.names):
        wanted = np.nan if version == 1 and place >= 10 else golden.records[name]
        np.testing.assert_allclose(stored.records[name], wanted, atol=1e-4, err_msg=name)
    maps = golden.maps + golden.layer_maps * (version - 1)
    for old, new in zip(stored.maps + stored.layer_maps, maps, strict=True):
        assert (old.image, old.layer) == (new.image, new.layer)
        for name in ("score", "weight", "score_after")[: version + 1]:
            np.testing.assert_allclose(getattr(old, name), getattr(new, name), atol=1e-4)


def test_version_1_shows_what_it_has_and_says_what_it_lacks():
    old, references = dar.Trace.load(DATA / "traces" / "version_1.trace.safetensors"), [Image.new("RGB", (8, 8))] * 2
    assert np.isnan(old.shares()["text"]).all() and "nan" not in str(old)
    assert len(old.overlays(references, show="weight")) == 2 and old.plot_heat(references).axes
    for call in (
        old.plot_shares,
        lambda: old.overlays(references, show="score_after"),
        lambda: old.colour_key(layer=0),
    ):
        with pytest.raises(dar.DARError, match="version 1"):
            call()


def test_each_layer_has_its_own_maps(golden):
    stored = load_file(Case("two_refs").folder / "dar_trace_per_reference.safetensors")
    assert [(one.layer, one.image) for one in golden.layer_maps] == [(n, image) for n in range(3) for image in (0, 1)]
    for one in golden.layer_maps[1::2]:
        mean = np.mean([value for name, value in stored.items() if name.endswith(f"layer{one.layer}.row0.r")], axis=0)
        np.testing.assert_allclose(one.score.ravel(), mean[24:] / (64 * 6), rtol=1e-4)


def test_the_plot_of_shares_averages_by_layer_and_by_step(golden):
    by_layer, by_step, change, _ = golden.plot_shares(branch=1).axes
    own = golden.records[(golden.records["branch"] == 1) & (golden.records["image"] == 1)].reshape(4, 3)
    assert by_layer.lines[2].get_ydata() == pytest.approx(own["share_before"].mean(0))
    assert by_step.lines[7].get_ydata() == pytest.approx(own["target_after"].mean(1))
    assert change.lines[2].get_ydata() == pytest.approx(
        100 * (own["text_after"] - own["text_before"]).mean(0), abs=1e-4
    )
    with pytest.raises(dar.DARError, match=r"branch 2, row 0. Its \(branch, row\) are \[\(0, 0\), \(1, 0\)\]"):
        golden.plot_shares(branch=2)


def test_colours_follow_one_key_whatever_lies_under_them():
    key = torch.zeros(1, 8, 1, 4)
    key[0, 4:] = np.log(3) / 2  # Image 2 gets three times the attention: 1.5 and 0.5 times an even share.
    trace = traced(key, [dar.Span(0, 4, grid=(2, 2)), dar.Span(4, 8, grid=(2, 2))])
    white, black = (Image.new("RGB", (32, 32), colour) for colour in ("white", "black"))
    scale = trace.colour_key()
    assert (scale.low, scale.high) == pytest.approx((0, 1.5))
    for references in ([white, black], [black, white]):
        for shown, top in ((None, 1.5), (scale._replace(high=3), 3)):
            colours = [pixels(one)[16, 16] for one in trace.overlays(references, key=shown)]
            np.testing.assert_allclose(colours, 255 * scale.colormap(np.array([0.5, 1.5]) / top)[:, :3], atol=3)


@pytest.mark.parametrize("mask", [{"is_causal": True}, {"attn_mask": torch.ones(6, 6).tril().log()}])
def test_shares_leave_out_what_the_host_hides(mask):
    class Masked(Attention):
        def forward(self, query, key):
            return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (query, key, key)), **mask)

    model, zeros = Model(), torch.zeros(1, 6, 1, 4)
    model.layers[0] = Masked()
    with dar.apply(model) as handle, handle.trace() as trace:
        model(zeros, zeros, dar.Layout((3, 5), [(1, 3)]))  # The two queries see 4 and 5 keys.
    each = (1 / 4 + 1 / 5) / 2
    np.testing.assert_allclose(
        list(trace.shares().values()), [[2 * each] * 2, [each] * 2, [1 - 3 * each] * 2], rtol=1e-6
    )
