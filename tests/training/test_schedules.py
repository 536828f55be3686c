import itertools
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from histotune.models.network import build_network
from histotune.training import loop, schedules
from support.networks import LOW_CONTRAST_DATA, POOLED_RECIPE, train_network
from support.training import CPU


def test_cosine_schedule_matches_torch_after_warmup():
    recipe = replace(POOLED_RECIPE, schedule="cosine", epochs=4)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    reference = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 90)
    for step in range(100):
        factor = schedules.compute_lr_factor(recipe, step // 25 + 1, step % 25 / 25)
        assert factor == pytest.approx(step / 10 if step < 10 else reference.get_last_lr()[0], abs=1e-9)
        if step >= 10:
            optimizer.step()
            reference.step()


def test_head_lr_applies_only_to_head():
    recipe = replace(POOLED_RECIPE, lr=0, head_lr=0.01, epochs=1, schedule="cosine")
    initial, trained = build_network(recipe, 3), train_network(recipe)[0]
    assert all(map(torch.equal, initial.backbone.parameters(), trained.backbone.parameters()))
    assert trained.head.classes.weight.any()


@pytest.mark.parametrize("seconds", [12, 60])
def test_resumed_timed_training_meets_time_limit(monkeypatch, seconds):
    ticks = itertools.count()
    fake_time = SimpleNamespace(perf_counter=lambda: next(ticks) / 2, time=lambda: 0)  # Each call advances by 0.5 s.
    monkeypatch.setattr(loop, "time", fake_time)
    recipe = replace(POOLED_RECIPE, seconds=seconds, epochs=3, schedule="cosine")
    first_state = next(loop.fit(recipe, LOW_CONTRAST_DATA, CPU))
    *_, final_state = loop.fit(recipe, LOW_CONTRAST_DATA, CPU, resume=first_state)
    assert sum(epoch.seconds for epoch in final_state.epochs) == pytest.approx(seconds, abs=1.5)
    assert final_state.done and len(final_state.epochs) == 3
    assert (final_state.epochs[0].passes > 1) == (seconds == 60)
