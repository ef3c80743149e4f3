"""Helpers that several folders of tests share."""

import shutil
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import PIL
import pytest
import torch
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

from dar.cli import main

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"
# Pillow 12, the last for Python 3.10, resamples some sizes differently from the one that made the golden data.
OLDER_PILLOW = int(PIL.__version__.split(".")[0]) < 13


def oracle(query, key, target, references, gamma=0.15, high=0.7, low=0.3, queries=64, joint=False, scale=None):
    """The rule for one row, (tokens, heads, dim), in NumPy loops. It shares no code with the package.

    Returns the scaled keys, and each reference key's score, normalised score and weight.
    """
    q, k = query.detach().double().cpu().numpy(), key.detach().double().cpu().numpy()
    rows = np.concatenate([np.arange(*span) for span in references])
    length, count = target[1] - target[0], min(queries, target[1] - target[0])
    scores = np.zeros(len(rows))
    for head in range(q.shape[1]):
        for i in range(count):
            row = target[0] + (i * (length - 1) // (count - 1) if count > 1 else 0)
            logits = k[rows, head * k.shape[1] // q.shape[1]] @ q[row, head] * (scale or q.shape[2] ** -0.5)
            exponentials = np.exp(logits - logits.max())
            scores += exponentials / exponentials.sum()
    groups = [scores] if joint else np.split(scores, np.cumsum([stop - start for start, stop in references])[:-1])
    normalised = np.concatenate([(g - g.min()) / np.ptp(g) if np.ptp(g) else np.full_like(g, np.nan) for g in groups])
    weights = np.where(normalised >= high, 1 + gamma, np.where(normalised <= low, 1 - gamma, 1.0))
    scaled = key.detach().clone()
    scaled[rows] = (key[rows].float() * torch.tensor(weights, device=key.device).float()[:, None, None]).to(key.dtype)
    return scaled, scores, normalised, weights


def assert_within(actual, expected, tolerance):
    torch.testing.assert_close(actual.cpu(), expected.cpu(), atol=tolerance, rtol=0)


def distance(first, second):
    return (first - second).abs().max().item()


@contextmanager
def host_reads():
    """Lists what would make the host wait for a GPU: operators whose result or shape depends on values, and the
    methods that copy to the host."""
    reads = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            tagged = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags)
            by_position = func is torch.ops.aten.index.Tensor and all(
                i is None or i.dtype != torch.bool for i in args[1]
            )
            if tagged and not by_position:
                reads.append(str(func))
            return func(*args, **(kwargs or {}))

    def watched(name):
        stock = getattr(torch.Tensor, name)
        return mock.patch.object(
            torch.Tensor, name, lambda *args, **kwargs: reads.append(name) or stock(*args, **kwargs)
        )

    with Watch(), watched("tolist"), watched("cpu"), watched("numpy"):
        yield reads


class GraphCounter:
    """A torch.compile backend that runs the graph as it is."""

    def __init__(self):
        self.graphs = 0

    def __call__(self, graph, inputs):
        self.graphs += 1
        return graph.forward


def run_dar(*arguments):
    """The exit status of the command line, run in this process."""
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code


def sample_project(folder):
    return shutil.copytree(DATA / "micon" / "sample", folder / "project")


def noise_picture(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def pixels(picture):
    with Image.open(picture) if isinstance(picture, Path) else picture.copy() as image:
        return np.asarray(image).astype(int)
