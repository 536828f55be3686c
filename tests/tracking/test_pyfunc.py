import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import histotune
from histotune.core.errors import InputError
from histotune.core.recipes import Recipe
from histotune.inference.saved_model import serialize_model
from histotune.models.network import build_network
from histotune.storage.files import Directory
from histotune.tracking import server

TILES = np.random.default_rng(0).integers(0, 256, (3, 4, 4, 3), np.uint8).repeat(10, 1).repeat(10, 2)


def save_model(directory):
    recipe = Recipe(model="test_efficientnet", pretrained=False, image_size=32, depth=1)
    network = build_network(recipe, 2)
    torch.nn.init.normal_(network.head.classes.weight, std=0.1, generator=torch.Generator().manual_seed(0))
    for name, content in serialize_model(network, ("a", "b"), 20.0).items():
        Directory(directory).write_file(name, content)
    return histotune.load(directory)


def load_pyfunc(uri):
    server.initialize_mlflow()
    import mlflow.pyfunc

    return mlflow.pyfunc.load_model(str(uri))


def test_every_input_type_matches_the_torch_module(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/unused.db")
    module, pyfunc_model = save_model(tmp_path / "model"), load_pyfunc(tmp_path / "model")
    paths = [tmp_path / f"{index}.png" for index in range(3)]
    for tile, path in zip(TILES, paths, strict=True):
        Image.fromarray(tile).save(path)
    floats = torch.stack([module.preprocess(path) for path in paths])
    expected = module(floats).softmax(1).numpy()
    for tiles in (TILES, paths, pd.DataFrame({"path": paths}), list(map(Image.fromarray, TILES)), floats.numpy()):
        table = pyfunc_model.predict(tiles)
        np.testing.assert_allclose(table[["p_a", "p_b"]], expected, atol=1e-5)
        assert list(table["predicted"]) == ["ab"[index] for index in expected.argmax(1)]
    table = pyfunc_model.predict(pd.DataFrame({"path": paths, "mpp": [None, 1.0, None]}, index=[7, 8, 9]))
    matched = module.predict(paths[1:2], mpp=1.0)[0]
    assert list(table.index) == [7, 8, 9] and abs(matched - expected[1]).max() > 1e-3
    np.testing.assert_allclose(table[["p_a", "p_b"]], [expected[0], matched, expected[2]], atol=1e-5)
    for invalid_input in (floats.numpy() * 255, TILES / 255, pd.DataFrame({"x": [1]}), paths[0], str(paths[0])):
        with pytest.raises(InputError):
            pyfunc_model.predict(invalid_input)


def test_served_model_reads_only_under_the_tile_root(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/unused.db")
    monkeypatch.delenv("HISTOTUNE_TILE_ROOT", raising=False)
    monkeypatch.chdir(tmp_path)
    expected = save_model(tmp_path / "model").predict(TILES[:1])[0, 0]
    pyfunc_model = load_pyfunc(tmp_path / "model")
    from mlflow.exceptions import MlflowException
    from mlflow.pyfunc.scoring_server import invocations

    root, outside_path = tmp_path / "tiles", tmp_path / "tiles-private/a.png"
    for path in (root / "a.png", outside_path):
        path.parent.mkdir()
        Image.fromarray(TILES[0]).save(path)
    (root / "link.png").symlink_to(outside_path)

    def send_request(body):
        content_type, content = ("text/csv", body) if isinstance(body, str) else ("application/json", json.dumps(body))
        response = invocations(content, content_type, pyfunc_model, None).response
        return json.loads(response)["predictions"][0]["p_a"]

    def list_bodies(path):
        return [{"dataframe_records": [{"path": path}]}, {"inputs": [path]}, {"inputs": {path: [0]}}, f"path\n{path}\n"]

    def assert_refused(body, reason):
        with pytest.raises(MlflowException) as error:
            send_request(body)
        assert reason in str(error.value.__context__)

    assert send_request({"inputs": TILES[:1].tolist()}) == pytest.approx(expected, abs=1e-5)
    for body in list_bodies(str(root / "a.png")):
        assert_refused(body, "HISTOTUNE_TILE_ROOT, which is not set")
    monkeypatch.setenv("HISTOTUNE_TILE_ROOT", "tiles")
    for body in list_bodies("a.png") + list_bodies(str(root / "a.png")):
        assert send_request(body) == pytest.approx(expected, abs=1e-5)
    for path in (str(outside_path), "../tiles-private/a.png", "../missing.png", "link.png"):
        for body in list_bodies(path):
            assert_refused(body, "is not under HISTOTUNE_TILE_ROOT")
    assert_refused({"dataframe_records": [{"path": "a\0.png"}]}, "is not under HISTOTUNE_TILE_ROOT")


def test_moved_model_loads_without_network_or_cache(tmp_path):
    expected = save_model(tmp_path / "model").predict(TILES)
    (tmp_path / "model").rename(tmp_path / "copy")
    np.save(tmp_path / "tiles.npy", TILES)
    code = """
import sys, mlflow.pyfunc, numpy
def reject_network(event, _):
    assert event not in ("socket.connect", "socket.getaddrinfo"), event
sys.addaudithook(reject_network)
print(*mlflow.pyfunc.load_model("copy").predict(numpy.load("tiles.npy"))["p_a"])
"""
    environment = os.environ | server.FORCED_ENVIRONMENT | {"HF_HOME": str(tmp_path / "empty"), "HF_HUB_OFFLINE": "1"}
    stdout = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment, timeout=120)
    np.testing.assert_allclose(list(map(float, stdout.split())), expected[:, 0], atol=1e-5)
    assert not (tmp_path / "empty").exists()
