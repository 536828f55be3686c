"""Decides which models are evaluated, under which names, and which pairs are compared. It reads no test tile."""

import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

from histotune.core.paths import make_portable_name
from histotune.core.recipes import Metric
from histotune.core.records import ComparisonFamily
from histotune.search.stages import (
    Candidate,
    Comparison,
    EvaluationRequest,
    FixedRecipesTask,
    Stage,
    StageExecutor,
    select_best_candidate,
)

REPEATS_STAGE = "repeats"


def make_file_name(label: str, dataset: str | None, used_names: Iterable[str]) -> str:
    """Return a portable file name for `label` that differs from `used_names`, also on a case-insensitive system."""
    name = make_portable_name(label) + (f"--{dataset}" if dataset else "")
    used = {other.casefold() for other in used_names}
    options = itertools.chain([name], (f"{name}-{count}" for count in itertools.count(2)))
    return next(option for option in options if option.casefold() not in used)


@dataclass
class EvaluationPlan:
    """The models to evaluate on the test set, and the pairs to compare."""

    contenders: list[Candidate]
    saved: list[Candidate]
    """The models whose weights are saved."""
    best_contenders: list[Candidate] = field(default_factory=list)
    """The best contender of each dataset."""
    best: list[Candidate] = field(default_factory=list)
    """The delivered model of each dataset."""
    pairs: dict[str, list[tuple[Candidate, Candidate]]] = field(default_factory=dict)
    """The (candidate, reference) pairs, by comparison title."""
    against_best: set[str] = field(default_factory=set)
    """The titles of the comparisons whose reference is the best contender."""
    models: list[Candidate] = field(default_factory=list)
    """The saved and the compared models."""
    names: dict[Candidate, str] = field(default_factory=dict)
    """The file name of each model and of each repeat."""
    repeats: dict[Candidate, list[Candidate]] = field(default_factory=dict)
    """For each compared model, its finished trials with other seeds."""

    @property
    def compared(self) -> list[Candidate]:
        """The models that occur in a pair."""
        return list(dict.fromkeys(model for pairs in self.pairs.values() for pair in pairs for model in pair))

    def add_model(self, model: Candidate) -> None:
        """Add `model` to `models` under an unused name, unless it is already there."""
        if model not in self.names:
            has_several_datasets = len({contender.dataset for contender in self.contenders}) > 1
            dataset = model.dataset if has_several_datasets else None
            self.names[model] = make_file_name(model.label, dataset, self.names.values())
            self.models.append(model)

    def add_comparison(self, comparison: Comparison) -> None:
        """Pair each candidate of `comparison` with its references on the same dataset."""
        against, pairs = comparison.against, self.pairs.setdefault(comparison.title, [])
        if against is None:
            self.against_best.add(comparison.title)
        for candidate in comparison.candidates:
            if isinstance(against, Stage):
                references = [other for other in against if other.recipe.model == candidate.recipe.model]
            else:
                references = [against] if against else self.best_contenders
            for reference in references:
                if reference.dataset == candidate.dataset and reference is not candidate:
                    # Without `against`, the hypothesis is about the best contender, so it comes first.
                    pairs.append((reference, candidate) if against is None else (candidate, reference))

    def train_repeats(self, executor: StageExecutor, seed_count: int) -> None:
        """Train each compared model with `seed_count - 1` further seeds."""
        if seed_count == 1 or not self.compared:
            return
        tasks = []
        for model in self.compared:
            seeds = [(model.recipe.seed + offset) % 2**32 for offset in range(1, seed_count)]
            recipes = {f"{self.names[model]}~seed{seed}": replace(model.recipe, seed=seed) for seed in seeds}
            tasks.append(FixedRecipesTask(REPEATS_STAGE, model.dataset, recipes))
        self.repeats = dict(zip(self.compared, executor.run_tasks(tasks), strict=True))
        self.names |= {repeat: repeat.label for repeats in self.repeats.values() for repeat in repeats}

    def deliver_best_trials(self, trained: Sequence[Candidate], metric: Metric) -> None:
        """Make a repeat or one of `trained` the `best` model if its validation `metric` beats every contender's."""
        trials = [*self.models, *trained, *itertools.chain(*self.repeats.values())]
        for index, contender in enumerate(self.best_contenders):
            best = select_best_candidate([trial for trial in trials if trial.dataset == contender.dataset], metric)
            if best.get_ranking_key(metric)[0] > contender.get_ranking_key(metric)[0]:
                if best not in self.models:  # Its label is unique only within its stage.
                    best = replace(best, label=f"{best.stage}-{best.label}")
                    self.add_model(best)
                self.saved.append(best)
                self.best[index] = best

    def get_comparison_families(self, evaluated_names: Collection[str]) -> tuple[ComparisonFamily, ...]:
        """Return each comparison's pairs by name, without the pairs of a model that has no evaluation."""
        families = []
        for title, pairs in self.pairs.items():
            # Two labels of one trial are not a hypothesis, and would only make Holm's correction stricter.
            distinct_pairs = [(a, b) for a, b in pairs if (a.recipe, a.members) != (b.recipe, b.members)]
            name_pairs = ((self.names[a], self.names[b]) for a, b in distinct_pairs or pairs)
            if evaluated := tuple(pair for pair in name_pairs if all(name in evaluated_names for name in pair)):
                families.append(ComparisonFamily(title=title, pairs=evaluated))
        return tuple(families)


def plan_evaluation(requests: Sequence[EvaluationRequest], executor: StageExecutor) -> EvaluationPlan:
    """Select each dataset's best contender on validation data, and name and pair the models of all folds."""
    contenders = [candidate for request in requests for candidate in request.contenders]
    baselines = [candidate for request in requests for candidate in request.baselines]
    plan = EvaluationPlan(contenders, saved=[*contenders, *baselines])
    for dataset in dict.fromkeys(candidate.dataset for candidate in contenders):
        candidates = [candidate for candidate in contenders if candidate.dataset == dataset]
        key = ("best", dataset, *(f"{candidate.stage}/{candidate.label}" for candidate in candidates))
        plan.best_contenders.append(executor.select_winner(key, candidates))
    plan.best = list(plan.best_contenders)
    for request in requests:
        for comparison in request.comparisons if request.contenders else ():
            plan.add_comparison(comparison)
    for model in (*plan.saved, *plan.compared):
        plan.add_model(model)
    return plan
