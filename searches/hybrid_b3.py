#!/usr/bin/env python
"""Hybrid-B3: select an EfficientNet, search the mix of cross-entropy and focal loss, then test whether it helped."""

from dataclasses import replace

from histotune import Augment, Recipe, Run, Settings, main, uniform

PAPER = Settings(
    data=("nct-crc-he-100k",),
    external=("crc-val-he-7k",),
    models=("EfficientNet-B0", "EfficientNet-B3", "EfficientNet-B5"),
)
RECIPE = Recipe(loss="wce", lr=1e-4, batch_size=32, augment=Augment(flips="both", rotate=15, color=0.1))
SPACE = {"lambda": uniform(0, 1), "gamma": uniform(0.5, 5)}
ABLATION_POINTS = [(0.90, 2), (0.95, 3), (0.9656, 4.1378), (0.98, 5), (0.99, 6)]


def study(run: Run, args: Settings) -> None:
    """Select a backbone, search the hybrid loss, and compare it with the baseline and the ablations."""
    backbones = run.grid("backbones", replace(RECIPE, epochs=30), model=args.models)
    baseline = replace(backbones.best.recipe, epochs=40)

    best_trial = run.search("search", replace(baseline, loss="hybrid", epochs=5), SPACE, trials=20).best
    hybrid = replace(best_trial.recipe, epochs=40)
    baseline = replace(baseline, depth=hybrid.depth)  # With --tune-depth too, only the loss differs.

    focal = replace(baseline, loss="focal", gamma=hybrid.gamma)
    losses = {"wce": baseline, "focal": focal, "dice": replace(baseline, loss="dice")}
    losses |= {"affinity": replace(baseline, loss="affinity"), "hybrid": hybrid}
    variants = {f"loss-{name}": recipe for name, recipe in losses.items()}
    for lambda_, gamma in ABLATION_POINTS:
        variants[f"lambda{lambda_}-gamma{gamma}"] = replace(hybrid, lambda_=lambda_, gamma=gamma)
    final, ablations = run.train_stages(final={"baseline": baseline, "hybrid": hybrid}, ablations=variants)

    run.test(final)
    run.compare("Hybrid against baseline", [final["hybrid"]], against=final["baseline"])
    run.compare("Backbones and ablations against baseline", backbones, ablations, against=final["baseline"])


if __name__ == "__main__":
    main(study, PAPER, metric="mcc", quick={"models": ("efficientnet_b0",)})
