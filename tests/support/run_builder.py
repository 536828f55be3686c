"""Synthetic run directories, for testing reports without training."""

import io
import uuid
import zlib
from dataclasses import replace

import numpy as np
from PIL import Image

from histotune.core import records
from histotune.core.audits import Audit
from histotune.core.predictions import Predictions
from histotune.core.recipes import Augment, Recipe
from histotune.storage.run_directory import RunDirectory

RECIPE = Recipe(loss="ce", head="dense", depth=1, stop_patience=2, augment=Augment(flips="horizontal", rotate=20))
LEARNING_RATES = [1e-3, 1e-4, 1e-5]


class RunBuilder:
    """Writes a run directory in the format of a study.

    A model is specified by its `error_count`: it misclassifies the first `error_count` of the `tile_count` test tiles.
    Extra keyword arguments of the constructor and the methods override fields of the record that is written.
    """

    def __init__(
        self, path, classes=("a", "b", "c"), tile_count=120, recipe=RECIPE, group_prefix="patient", **overrides
    ):
        self.path = path
        self.directory = RunDirectory(path)
        self.classes = tuple(classes)
        self.tile_count = tile_count
        self.recipe = recipe
        self.group_prefix = group_prefix
        self.trial_rows = []
        self.summary = records.Summary(
            id=uuid.uuid4().hex,
            study="crc_baytune",
            description="A synthetic run.",
            status="finished",
            started=1.7e9,
            settings={"seed": 42},
            versions={"histotune": "0.1.0", "torch": "2.14.1", "code": "c0de"},
            metric="accuracy",
            datasets=(),
        )
        self.update_summary(**overrides)

    def update_summary(self, **changes):
        """Replace fields of the summary, write it, and return the builder."""
        self.summary = replace(self.summary, **changes)
        self.directory.write_summary(self.summary)
        return self

    def _append_to_summary(self, field_name, item):
        return self.update_summary(**{field_name: (*getattr(self.summary, field_name), item)})

    def add_dataset(self, name, digests=None, summary_field="datasets", **overrides):
        """Add a dataset to `summary_field`, which is "datasets" or "external", and return the builder."""
        counts = {split: dict.fromkeys(self.classes, 40) for split in ("train", "val", "test")}
        defaults = {"source": name, "split": "tile", "groups": 0, "fingerprint": name, "counts": counts}
        self.directory.write_tile_digests(name, digests or [f"{name}{index}".replace(" ", "_") for index in range(5)])
        dataset = records.DatasetRecord(name=name, classes=self.classes, **defaults | overrides)
        return self._append_to_summary(summary_field, dataset)

    def add_audit(self, name):
        """Write an audit and a contact sheet for the dataset `name`."""
        empty_fields = {key: {} for key in ("classes", "splits", "by_group", "skipped_files", "leaks")}
        empty_fields |= dict.fromkeys(("ignored_files", "exact_copies", "turned_copies"), ())
        empty_fields |= dict.fromkeys(("groups", "skipped", "duplicates"), 0)
        audit = Audit(
            name=name,
            source=name,
            tiles=9,
            split="tile",
            mpp=None,
            synthetic=False,
            notes=("A note.",),
            sizes={"32×32": 9},
            formats={"PNG RGB": 9},
            colour_accuracy=0.625,
            majority_accuracy=0.25,
            **empty_fields,
        )
        contact_sheet = io.BytesIO()
        Image.new("RGB", (320, 32 * len(self.classes)), "pink").save(contact_sheet, "JPEG")
        self.directory.write_audit(audit, contact_sheet.getvalue())

    def add_trial(self, name, dataset, status="finished", scores=(0.5, 0.8, 0.7), point=None, error=None, **overrides):
        """Add a trial with one epoch for each validation accuracy in `scores`, and return its row."""
        recipe, trial_id = self.recipe.with_hyperparameters(point or {}), uuid.uuid4().hex[:16]
        constants = {"lr": 1e-4, "train_loss": 1, "train_accuracy": 0.5, "seconds": 10, "ended": 1.7e9}
        epochs = tuple(
            records.Epoch(number=epoch_number, val_mcc=score - 0.1, val_accuracy=score, val_loss=1 - score, **constants)
            for epoch_number, score in enumerate(scores, 1)
        )
        if epochs or error:
            hardware = {"processor": "Z80", "precision": "fp32", "threads": "1"}
            self.directory.write_trial_record(
                records.TrialRecord(
                    id=trial_id, recipe=recipe, status=status, started=0, epochs=epochs, error=error, hardware=hardware
                )
            )
        defaults = {"stage": "final", "model": recipe.model, "hyperparameters": recipe.get_hyperparameters()}
        row = records.TrialRow(name=name, dataset=dataset, trial=trial_id, status=status, **defaults | overrides)
        self.trial_rows.append(row)
        self.directory.write_trial_rows(self.trial_rows)
        return row

    def add_search(self, name, dataset, scores, space=None, points=None):
        """Add a search with one trial for each best validation accuracy in `scores`."""
        space = space or {"lr": {"kind": "choice", "values": LEARNING_RATES}}
        for trial_number, score in enumerate(scores, 1):
            point = points[trial_number - 1] if points else {"lr": LEARNING_RATES[trial_number % 3]}
            row_fields = {"stage": "search", "search": name, "number": trial_number}
            self.add_trial(f"{name} #{trial_number}", dataset, scores=(score - 0.1, score), point=point, **row_fields)
        search = records.SearchRecord(
            stage="search",
            dataset=dataset,
            name=name,
            searcher="gp",
            metric="accuracy",
            trials=len(scores),
            space=space,
        )
        self._append_to_summary("searches", search)

    def _write_predictions(self, name, error_count, group_count=0):
        """Write the predictions file `name`, and return its scores."""
        indices, class_count = np.arange(self.tile_count), len(self.classes)
        labels = indices % class_count
        predicted = (labels + (indices < error_count)) % class_count
        paths = tuple(f"tile{index}.png" for index in indices)
        groups = tuple(f"{self.group_prefix}{index % group_count}" for index in indices) if group_count else None
        predictions = Predictions(self.classes, paths, groups, labels, predicted, np.eye(class_count)[predicted])
        self.directory.write_predictions(name, predictions)
        return predictions.compute_scores()

    def add_model(self, label, dataset, error_count, seeds=None, **overrides):
        """Add a tested model, and return its name. `seeds` maps the seed of each repeat to its error count."""
        name, seeds = f"model{zlib.crc32(label.encode()):x}--{dataset}", seeds or {}
        group_count = next(record.groups for record in self.summary.datasets if record.name == dataset)
        test_scores = self._write_predictions(name, error_count, group_count)
        row = self.add_trial(label, dataset, point={"model": label})
        repeat_scores = {
            f"{name}~seed{seed}": self._write_predictions(f"{name}~seed{seed}", count, group_count)
            for seed, count in seeds.items()
        }
        first, second = self.classes[:2]
        examples = tuple(
            records.ExampleTile(
                kind=kind, path=f"{self.group_prefix}1/1.png", label=first, predicted=predicted, confidence=0.9
            )
            for kind, predicted in (("typical", first), ("mistake", second))
        )
        self.directory.write_examples(name, np.full((2, 224, 224, 3), 200, np.uint8), np.zeros((2, 224, 224), np.uint8))
        defaults = {
            "trial": row.trial,
            "hyperparameters": row.hyperparameters,
            "test": test_scores,
            "stage": "final",
            "validation": {"accuracy": 0.8, "mcc": 0.7, "loss": 0.2, "balanced_accuracy": 0.8, "auroc": 0.9},
            "best": not any(model.dataset == dataset for model in self.summary.models),
            "contender": True,
            "external": {
                record.name: self._write_predictions(f"{name}@{record.name}", 2 * error_count)
                for record in self.summary.external
            },
            "noise": {"0.00": test_scores["accuracy"], "0.05": test_scores["accuracy"] / 2},
            "perturbed": {"stain": {"0.25": 0.6}, "blur": {"2": 0.5}, "jpeg": {"70": 0.4, "30": 0.3}},
            "robustness": 0.75 * test_scores["accuracy"],
            "repeats": tuple(repeat_scores),
            "repeats_test": tuple(repeat_scores.values()),
            "repeats_mcc": tuple(scores["mcc"] for scores in repeat_scores.values()),
            "examples": examples,
            "ms_per_tile": 2.0,
            "parameters": 1000,
            "trainable_parameters": 400,
        }
        model = records.TestedModel(name=name, label=label, model=label, dataset=dataset, **defaults | overrides)
        self._append_to_summary("models", model)
        return name

    def add_comparisons(self, *pairs, title="The main question"):
        """Add one family of comparisons between pairs of model names, and return the builder."""
        return self._append_to_summary("questions", records.ComparisonFamily(title=title, pairs=pairs))

    def add_results(self, error_counts, **dataset_options):
        """Add datasets and models from `{dataset: {label: error_count}}`, and return the builder.

        On each dataset, the first model is compared with each of the others.
        """
        pairs = []
        for dataset, counts in error_counts.items():
            self.add_dataset(dataset, **dataset_options)
            first, *others = (self.add_model(label, dataset, count) for label, count in counts.items())
            pairs += [(first, other) for other in others]
        return self.add_comparisons(*pairs) if pairs else self
