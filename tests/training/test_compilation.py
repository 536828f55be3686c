"""The compiled training step. All but one test replace Inductor, which takes minutes, with a counting backend."""

from dataclasses import replace
from typing import get_args

import pytest
import torch

from histotune.core.recipes import Loss
from histotune.storage.run_directory import RunDirectory
from histotune.training.checkpoints import run_trial_attempt
from histotune.training.loop import fit
from histotune.training.worker_cache import WorkerCache
from support import training
from support.training import CPU, DATA, assert_identical, train_to_end

RECIPE = replace(training.RECIPE, model="test_resnet", loss="hybrid", epochs=2, batch_size=14)
COMPILING = replace(CPU, compiles=True)


@pytest.fixture
def use_backend(monkeypatch):
    compile_function = torch.compile
    torch.compiler.reset()
    return lambda backend: monkeypatch.setattr(
        torch, "compile", lambda function, options, **flags: compile_function(function, backend=backend, **flags)
    )


@pytest.fixture
def compiled_graphs(use_backend):
    graphs = []
    use_backend(lambda graph, inputs: graphs.append(graph) or graph)
    return graphs


def test_a_search_compiles_once_and_equals_eager_training(compiled_graphs):
    cache = WorkerCache()
    for lr, lambda_, gamma in ((1e-3, 0.1, 0.5), (3e-3, 0.9, 4.0), (1e-4, 0.5, 2.0)):
        recipe = replace(RECIPE, lr=lr, lambda_=lambda_, gamma=gamma)
        actual, expected = train_to_end(recipe, DATA, COMPILING, cache=cache)[0], train_to_end(recipe, DATA, CPU)[0]
        torch.testing.assert_close(actual["losses"], expected["losses"], rtol=1e-3, atol=0)
    assert len(compiled_graphs) == 1


@pytest.mark.parametrize(
    "changes",
    [
        *({"loss": loss} for loss in get_args(Loss) if loss != "hybrid"),
        {"model": "test_efficientnet", "head": "pooled"},
        {"model": "test_vit", "head": "linear"},
        {"model": "MobileNet", "depth": 1},
    ],
    ids=str,
)
def test_the_step_has_no_graph_break(changes, compiled_graphs):
    assert next(fit(replace(RECIPE, **changes), DATA, COMPILING)).compilation == "on"
    assert len(compiled_graphs) == 1


def fail_to_compile(graph, inputs):
    raise RuntimeError("no compiler")


def drop_first_gradients(graph, inputs):
    """The loss is right, but the convolutions get no gradient."""
    return lambda *tensors: graph(*(tensor.detach() if tensor.dim() == 4 else tensor for tensor in tensors))


@pytest.mark.parametrize(
    ("backend", "reason"), [(fail_to_compile, "cannot be compiled"), (drop_first_gradients, "disagrees")]
)
def test_a_faulty_compiler_leaves_eager_training_and_a_reason(backend, reason, use_backend, tmp_path):
    use_backend(backend)
    recipe = replace(RECIPE, head="linear")
    *_, record = run_trial_attempt(RunDirectory(tmp_path), "a", recipe, DATA, COMPILING)
    *_, expected = fit(recipe, DATA, CPU)
    assert reason in record.hardware["compilation"]
    assert [epoch.val_loss for epoch in record.epochs] == [epoch.val_loss for epoch in expected.epochs]


@pytest.mark.slow
def test_inductor_agrees_with_eager_training_and_resumes_exactly():
    torch.compiler.reset()
    first, last = fit(RECIPE, DATA, COMPILING)
    assert last.compilation == "on"
    assert first.epochs[0].train_loss == pytest.approx(next(fit(RECIPE, DATA, CPU)).epochs[0].train_loss, rel=0.01)
    assert_identical(next(fit(RECIPE, DATA, COMPILING, resume=first)).tensors, last.tensors)
