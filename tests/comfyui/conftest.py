import logging
import os
from pathlib import Path

import pytest

from tests.comfyui.checkout import MODELS, Checkout
from tests.comfyui.rig import Rig
from tests.comfyui.stand_in import STYLES, StandIn

ON_A_CHECKOUT = [pytest.param(f"checkout {kind}", marks=pytest.mark.upstream) for kind in MODELS]


@pytest.fixture(scope="package")
def checkout(tmp_path_factory):
    if "DAR_COMFYUI_SRC" not in os.environ:
        pytest.skip("DAR_COMFYUI_SRC is not set")
    folder = Path(os.environ["DAR_COMFYUI_SRC"]).resolve()
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield Checkout(folder, tmp_path_factory.mktemp("comfyui"))


@pytest.fixture(params=[*STYLES, *ON_A_CHECKOUT])
def rig(request):
    """Every model, on the stand-in and on a checkout."""
    real, _, kind = request.param.rpartition(" ")
    return Rig(request.getfixturevalue("checkout") if real else StandIn(), kind)


@pytest.fixture
def flux():
    return Rig(StandIn(), "flux")


@pytest.fixture
def log(caplog):
    """Gives the lines that the nodes have logged."""
    caplog.set_level(logging.INFO, "dar.comfyui")
    return lambda: [record.getMessage() for record in caplog.records if record.name == "dar.comfyui"]
