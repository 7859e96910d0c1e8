"""Files as each format version wrote them. Never remake these: add a folder for a new version."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import srdeploy
from srdeploy.training.loop import train
from srdeploy.training.recipe import Recipe
from tests.support import levels_apart, photo


@pytest.fixture(
    params=sorted(Path(__file__).parent.glob("v*")), ids=lambda path: path.name, autouse=True
)
def stored_files(request, tmp_path, monkeypatch):
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "engine",
    [
        lambda: "engine.onnx",
        lambda: srdeploy.build_engine("engine.onnx.graph.onnx", backend="openvino"),
        lambda: srdeploy.build_engine("export.onnx", backend="openvino"),
        lambda: srdeploy.build_engine(srdeploy.export("weights.safetensors"), backend="openvino"),
    ],
)
def test_each_file_still_gives_its_picture(engine):
    with srdeploy.load(engine()) as loaded:
        assert levels_apart(loaded.upscale(photo(6, 8)), np.load("expected.npy")) <= 1


def test_a_training_run_goes_on(training_pictures, caplog):
    recipe = Recipe("espcn", 2, 30, 2, 8, learning_rate=0.03, validate_every=20)
    progress = train(
        recipe, [training_pictures], Path("weights.safetensors"), sizes={"width": 4, "inner": 4}
    )
    assert "at step 20 of 30" in caplog.text and len(progress.losses) == 30
