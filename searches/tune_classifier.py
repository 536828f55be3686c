#!/usr/bin/env python
"""Tune a classifier: search its learning rate and regularization with pruning, then test whether tuning helped."""

from dataclasses import replace

from histotune import Augment, Recipe, Run, Settings, loguniform, main, uniform

AUGMENT = Augment(flips="all", stain=0.15)
RECIPE = Recipe(optimizer="adamw", lr=1e-3, weight_decay=0.01, schedule="cosine", epochs=10, augment=AUGMENT)
SPACE = {
    "lr": loguniform(3e-5, 3e-3),
    "weight_decay": loguniform(1e-4, 0.3),
    "dropout": uniform(0, 0.5),
    "augment.stain": uniform(0.05, 0.3),
}


def study(run: Run, args: Settings) -> None:
    """Search each model's hyperparameters, and compare each winner with its untuned baseline."""
    recipes = [replace(RECIPE, model=model) for model in args.models]
    tuned = run.search("search", recipes, SPACE, trials=32, searcher="tpe", baseline="baseline")

    run.test(tuned, tuned.baselines)
    run.compare("Tuned against fixed", tuned, against=tuned.baselines)
    run.compare("The best architecture against the others", tuned)


if __name__ == "__main__":
    main(study, Settings(models=("efficientnet_b0",), prune=True), metric="mcc")
