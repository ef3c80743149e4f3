"""The patch on upstream's real code."""

import functools
import importlib.util
import os
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

import dar
from dar.models.adapters import adapter_for
from tests.models.omnigen2.golden import BATCH_CASES, CALL, CHECKPOINT, IMAGE, MODES, PIPELINE_CASES, Case, in_mode
from tests.support import GraphCounter, assert_within, distance, run_dar, sample_project

SOURCE = os.environ.get("DAR_OMNIGEN2_SRC")
pytestmark = [pytest.mark.upstream, pytest.mark.skipif(not SOURCE, reason="DAR_OMNIGEN2_SRC is not set")]
TWO = Case("two_refs")


@pytest.fixture
def pipe():
    pipeline = adapter_for(CHECKPOINT, device="cpu", upstream=Path(SOURCE)).load()
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def run(pipe, case=TWO, **changes):
    torch.manual_seed(case.spec["global_seed"])
    references = [Image.open(path).convert("RGB") for path in case.references] or None
    generator = torch.Generator().manual_seed(case.spec["seed"])
    return pipe(
        input_images=references, generator=generator, output_type="pt", **case.spec["arguments"] | changes
    ).images


def assert_golden(pipe):
    assert_within(run(pipe), TWO.expected("per_reference")["image"], IMAGE)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", PIPELINE_CASES)
def test_whole_runs(pipe, name, mode):
    with in_mode(pipe, mode):
        assert_within(run(pipe, Case(name)), Case(name).expected(mode)["image"], IMAGE)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", BATCH_CASES)
def test_padded_batches(pipe, name, mode):
    model = pipe.transformer
    table = model.rope_embedder.get_freqs_cis(model.config.axes_dim_rope, model.config.axes_lens, theta=10000)
    with in_mode(model, mode):
        assert_within(Case(name).call(model, freqs_cis=table), Case(name).expected(mode)["output"], CALL)


def test_removal_is_exact_and_processors_can_be_set_by_hand(pipe):
    stock = run(pipe)
    for layer, block in enumerate(pipe.transformer.layers):
        block.attn.set_processor(dar.OmniGen2Processor(pipe, layer))
    assert_golden(pipe)
    dar.remove(pipe)
    assert torch.equal(run(pipe), stock)


def test_a_remote_code_copy_in_one_file_under_another_name(pipe, tmp_path, monkeypatch):
    model = pipe.transformer
    parts = [sys.modules[type(one).__module__].__file__ for one in (model.layers[0].attn.processor, model)]
    text = "\n".join(Path(part).read_text() for part in parts)
    text = text.replace("from ..attention_processor import", "#").replace("from ..utils", "from ...utils")
    (tmp_path / "remote.py").write_text(text.replace("from .embeddings", "from ..embeddings"))
    spec = importlib.util.spec_from_file_location("omnigen2.models.transformers.remote", tmp_path / "remote.py")
    monkeypatch.setitem(sys.modules, spec.name, importlib.util.module_from_spec(spec))
    spec.loader.exec_module(sys.modules[spec.name])
    pipe.transformer = sys.modules[spec.name].OmniGen2Transformer2DModel.from_pretrained(CHECKPOINT / "transformer")
    assert type(pipe.transformer.layers[0].attn.processor).__module__ == spec.name
    dar.apply(pipe)
    assert_golden(pipe)


def test_the_flash_attention_processor_keeps_its_kernel(pipe, monkeypatch):
    """With exact attention in place of flash-attn's functions, for a batch of one."""
    module, calls = sys.modules[type(pipe.transformer.layers[0].attn.processor).__module__], []

    def attention(*tensors, softmax_scale, **_):
        calls.append(1)
        heads_first = (tensor.transpose(0, 1) for tensor in tensors)
        return torch.nn.functional.scaled_dot_product_attention(*heads_first, scale=softmax_scale).transpose(0, 1)

    monkeypatch.setattr(module, "flash_attn_varlen_func", attention, raising=False)
    monkeypatch.setattr(module, "index_first_axis", lambda tensor, rows: tensor[rows], raising=False)
    monkeypatch.setattr(module, "pad_input", lambda tensor, *_: tensor[None], raising=False)
    for block in pipe.transformer.layers:
        block.attn.set_processor(object.__new__(module.OmniGen2AttnProcessorFlash2Varlen))
    dar.apply(pipe)
    assert_golden(pipe)
    assert len(calls) == 4 * 3 * 3


@pytest.mark.parametrize("cache", ["teacache", "taylorseer"])
def test_step_caches_skip_layers_and_dar_acts_in_the_rest(pipe, cache):
    if cache == "teacache":
        pipe.transformer.enable_teacache, pipe.transformer.teacache_rel_l1_thresh = True, 1e9
    else:
        pipe.enable_taylorseer = True
    stock = run(pipe, num_inference_steps=9)
    with dar.apply(pipe) as handle, handle.trace() as trace:
        assert distance(run(pipe, num_inference_steps=9), stock) > 0.01
    steps = sorted(set(trace.records["step"]))
    assert steps == ([0, 8] if cache == "teacache" else [0, 1, 2, 3, 4, 7])
    assert handle.calls == len(steps) * 2 * 3


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("offload", ["model", "group", "sequential"])
def test_offload_before_or_after(pipe, offload, patch_first):
    from accelerate import cpu_offload

    cpu = torch.device("cpu")
    steps = [
        lambda: dar.apply(pipe),
        {
            "model": lambda: pipe.enable_model_cpu_offload(device=cpu),
            "group": lambda: pipe.transformer.enable_group_offload(cpu, cpu, num_blocks_per_group=1),
            "sequential": lambda: cpu_offload(pipe.transformer, cpu),
        }[offload],
    ]
    for step in steps if patch_first else steps[::-1]:
        step()
    assert_golden(pipe)


def test_lora_added_after_patching(pipe):
    peft = pytest.importorskip("peft")
    dar.apply(pipe)
    torch.manual_seed(0)
    pipe.transformer.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "to_k"], init_lora_weights=False))
    with_lora = run(pipe)
    assert distance(with_lora, TWO.expected("per_reference")["image"]) > 0.01
    dar.remove(pipe)
    assert distance(with_lora, run(pipe)) > 0.01


def test_compiled_blocks(pipe):
    dar.apply(pipe)
    counter = GraphCounter()
    for block in pipe.transformer.layers:
        block.compile(backend=counter, fullgraph=True, dynamic=True)
    assert_golden(pipe)
    assert counter.graphs == 1


def test_a_wrapper_that_makes_upstream_drop_the_references_is_an_error(pipe):
    dar.apply(pipe)
    model, forward = pipe.transformer, pipe.transformer.forward
    model.forward = functools.wraps(forward)(lambda *args, **kwargs: forward(*args, **kwargs))
    assert_golden(pipe)
    model.forward = lambda *args, **kwargs: forward(*args, **kwargs)
    with pytest.raises(dar.DARError, match="drops every reference"):
        run(pipe)
    del model.forward
    pipe.transformer = torch.compile(model, backend="eager")
    with pytest.raises(dar.DARError, match="drops every reference"):
        dar.apply(pipe)


def test_generate_with_upstream_fills_the_layout_and_repeats(tmp_path):
    root = sample_project(tmp_path)
    command = ["generate", "--model", CHECKPOINT, "--upstream", SOURCE, "--root", root, "--device", "cpu"]
    command += [f"--set={setting}" for setting in ("height=32", "width=32", "num_inference_steps=2")]
    assert run_dar(*command, "--name", "all") == run_dar(*command, "--name", "some", "--task", "story_infer") == 0
    folder = root / "outputs" / "generations"
    assert len(list(folder.glob("all/*/*.png"))) == 12
    assert (folder / "all/story_infer/case_0002.png").read_bytes() == (
        folder / "some/story_infer/case_0002.png"
    ).read_bytes()
