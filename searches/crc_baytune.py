#!/usr/bin/env python
"""CRC-BayTune: tune eight partly frozen architectures by Bayesian optimization, then test whether tuning helped."""

from dataclasses import replace

from histotune import Augment, Reading, Recipe, Run, Settings, choice, main

PAPER = Settings(
    data=("crc-val-he-7k", "kather2016"),
    reading=Reading(classes=("NORM", "STR", "LYM")),
    models=(
        *("DenseNet201", "EfficientNetV2S", "InceptionV3", "InceptionResNetV2"),
        *("MobileNet", "MobileNetV2", "NASNetMobile", "ResNet50V2"),
    ),
)
RECIPE = Recipe(
    head="dense",
    depth=1,
    loss="ce",
    lr=1e-4,
    batch_size=32,
    epochs=20,
    stop_patience=2,
    halve_patience=2,
    keep_best="loss",
    augment=Augment(flips="horizontal", rotate=20, shift=0.1, shear=0.1, zoom=0.1, fill="nearest"),
)
SPACE = {"lr": choice(1e-3, 3e-4, 1e-4, 5e-5, 1e-5), "batch_size": choice(10, 16, 32, 64)}
QUICK = {"models": ("DenseNet201", "MobileNetV2"), "epochs": 4, "image_size": 96}


def study(run: Run, args: Settings) -> None:
    """Search the learning rate and batch size of each architecture, and compare each winner with its baseline."""
    recipes = [replace(RECIPE, model=model) for model in args.models]
    tuned = run.search("search", recipes, SPACE, trials=10, searcher="gp", parallel_trials=1, baseline="baseline")

    run.test(tuned, tuned.baselines)
    run.compare("The best architecture against the others", tuned)
    run.compare("Tuned against fixed", tuned, against=tuned.baselines)


if __name__ == "__main__":
    main(study, PAPER, metric="accuracy", quick=QUICK, plain_resize=True)
