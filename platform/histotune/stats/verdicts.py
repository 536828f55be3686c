"""Describes a test result in two or three sentences: the conclusion, the effect size and the assumptions."""

import math
from collections.abc import Sequence
from dataclasses import replace

from histotune.core.formatting import METRIC_LABELS, format_count
from histotune.stats.results import (
    ALPHA,
    Comparison,
    Decision,
    Friedman,
    Interval,
    ModelSummary,
    RankPair,
    TukeyPair,
    Verdict,
)
from histotune.stats.sign_flip import count_required_units

REPEATS_HINT = " (see --repeats)"
"""Removed from the report of a run with a time budget, which does not accept that flag."""
FOLDS_HINT = " (--folds tests on every group)"
"""Removed from the report of a run that is already cross-validated."""
PERCENT_METRICS = ("accuracy", "balanced_accuracy")
"""Differences in these metrics are given in percentage points."""
_MAX_NAMED_PAIRS = 3
_COMPARATIVES = {"accuracy": "is more accurate", "loss": "has a lower loss", "score": "scores higher"}
_SAME_SLIDES = "on tiles of the same slides"


def format_p_value(p: float) -> str:
    """Format `p` with enough digits that rounding does not move it across ALPHA."""
    if p < 0.001:
        return "p < 0.001"
    digits = next((digits for digits in range(2, 12) if (float(f"{p:.{digits}g}") < ALPHA) == (p < ALPHA)), 12)
    return f"p = {p:.{digits}g}"


def _format_amount(value: float, sign: str = "") -> str:
    """Format with three significant digits, so that a small difference is never shown as zero."""
    if value == 0:
        return "0"
    return f"{value:{sign}.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


def _format_interval(interval: Interval, level: float, scale: float = 1) -> str:
    low, high = sorted(scale * limit for limit in interval)
    return f"{100 * level:.4g}% interval {_format_amount(low, '+')} to {_format_amount(high, '+')}"


def _get_metric_label(decision: Decision) -> str:
    return METRIC_LABELS.get(decision.metric, decision.metric)


def _order_names(names: tuple[str, str], decision: Decision) -> tuple[str, str]:
    """Return the name of the better model first."""
    is_a_better = decision.difference <= 0 if decision.metric == "loss" else decision.difference >= 0
    return names if is_a_better else (names[1], names[0])


def _format_effect(decision: Decision, *, absolute: bool = False, mention_holm: bool = True) -> str:
    """Format the difference with its interval and p-value. `absolute` orients it so that it is positive."""
    is_percent = decision.metric in PERCENT_METRICS
    scale = (100 if is_percent else 1) * (-1 if absolute and decision.difference < 0 else 1)
    unit = " percentage points" if is_percent else " on average" * (decision.metric == "score")
    interval = f"{_format_interval(decision.ci, decision.level, scale)}; " if decision.ci else ""
    p = format_p_value(decision.p_holm)
    if decision.family > 1 and mention_holm:
        p += f" after Holm's correction for {decision.family} comparisons"
    return f"{_format_amount(scale * decision.difference, '' if absolute else '+')}{unit} ({interval}{p})"


def _describe_difference(names: tuple[str, str], decision: Decision, scope: str = "") -> str:
    """Return the conclusion on two models, to follow an introductory phrase if it does not start with a name."""
    metric = _get_metric_label(decision)
    if decision.different:
        better, worse = _order_names(names, decision)
        comparative = _COMPARATIVES.get(decision.metric, f"has a higher {metric}")
        return f"{better} {comparative} than {worse}{scope}, by {_format_effect(decision, absolute=True)}"
    return f"no difference in {metric} is shown{scope}: {names[0]} minus {names[1]} is {_format_effect(decision)}"


def _explain_untestable(decision: Decision) -> str:
    threshold = f"p < {ALPHA}" + " after Holm's correction" * (decision.family > 1)
    hint = FOLDS_HINT * (decision.unit == "groups")
    if decision.rare_class is not None:
        return f"the class {decision.rare_class} is in too few {decision.unit} for a test to reach {threshold}{hint}"
    units = format_count(decision.units, decision.unit.removesuffix("s"))
    required_count = count_required_units(round(ALPHA / (1 - decision.level)))
    return f"with only {units}, a test can never reach {threshold}, and it takes at least {required_count}{hint}"


def _describe_untestable(names: tuple[str, str], decision: Decision) -> str:
    return (
        f"The difference in {_get_metric_label(decision)} cannot be tested: {_explain_untestable(decision)}. "
        f"In this data, {names[0]} minus {names[1]} is {_format_effect(decision)}, and nothing is ruled out."
    )


def _make_headline(different: bool, testable: bool, scope: str) -> str:
    if not testable:
        return "The difference cannot be tested"
    return f"{'A' if different else 'No'} difference is shown {scope}"


def _make_pair_verdict(text: str, decisions: Sequence[Decision], seed_count: int) -> Verdict:
    """Give `text` the scope that holds for all `decisions`. `seed_count` is the smallest among them."""
    different, testable = any(d.different for d in decisions), any(d.ci for d in decisions)
    verdict = Verdict(
        different=different,
        text=text,
        headline=_make_headline(different, testable, "between " + ("recipes" if seed_count > 1 else "trained models")),
        testable=testable,
        subject="recipes" if seed_count > 1 else "trained models",
        population="new patients or slides",
    )
    return limit_to_same_slides(verdict) if any(d.unit == "tiles" for d in decisions) else verdict


def limit_to_same_slides(verdict: Verdict) -> Verdict:
    """Restrict the verdict's headline and population to tiles of the slides that were tested."""
    suffix = f", {_SAME_SLIDES}" * (verdict.testable and _SAME_SLIDES not in verdict.headline)
    return replace(verdict, headline=verdict.headline + suffix, population="tiles of the same slides")


def describe_pair(names: tuple[str, str], decision: Decision, seed_count: int) -> Verdict:
    """Return the verdict on two trained models, or on two recipes if `seed_count` > 1."""
    if decision.ci is None:
        return _make_pair_verdict(_describe_untestable(names, decision), [decision], seed_count)
    test = "McNemar's exact test" if decision.test == "mcnemar" else "A sign-flip test"
    assumption = f"{test} took the {decision.units:,} {decision.unit} as independent"
    if decision.unit == "groups":
        conclusion, assumption = _describe_difference(names, decision), f"{assumption}, not their tiles"
    else:
        conclusion = _describe_difference(names, decision, f" {_SAME_SLIDES}")
        assumption += "; without patient or slide identifiers, it says nothing about new patients"
    opening = "Of these two trained models"
    scope = f"This does not compare their recipes: other seeds may give another result{REPEATS_HINT}"
    if seed_count > 1:
        opening = f"Over {seed_count} seeds"
        scope = "This compares the recipes: the difference is the mean over the seeds, and allows for their variance"
    return _make_pair_verdict(f"{opening}, {conclusion}. {assumption}. {scope}.", [decision], seed_count)


def describe_family(comparisons: Sequence[Comparison], dataset_suffixes: Sequence[str]) -> Verdict:
    """Return the verdict on several pairs. Each suffix names its pair's dataset, as in " on NAME", or is empty."""
    decisions = [comparison.decision for comparison in comparisons]
    seed_counts = sorted({len(comparison.seeds.differences) if comparison.seeds else 1 for comparison in comparisons})
    index = max(
        range(len(decisions)),
        key=lambda i: (decisions[i].different, decisions[i].ci is not None, abs(decisions[i].difference)),
    )
    largest, total, significant = decisions[index], len(decisions), sum(d.different for d in decisions)
    better, worse = _order_names((comparisons[index].a.name, comparisons[index].b.name), largest)
    detail = {0: "The largest observed difference", 1: "The difference"}.get(significant, "The largest of them")
    detail += f" is {better} over {worse}{dataset_suffixes[index]}, by "
    detail += _format_effect(largest, absolute=True, mention_holm=False)
    if largest.ci is None:
        reason = (
            f"The {total} differences in {_get_metric_label(largest)} cannot be tested: {_explain_untestable(largest)}"
        )
        return _make_pair_verdict(f"{reason}. {detail}, and nothing is ruled out.", decisions, seed_counts[0])
    units = {decision.unit for decision in decisions}
    conclusion = (
        f"{significant or ('Neither' if total == 2 else 'None')} of {total} comparisons show{'s' * (significant <= 1)} "
        f"a difference in {_get_metric_label(largest)} between {'recipes' if seed_counts[0] > 1 else 'trained models'}"
        f"{f' {_SAME_SLIDES}' * ('tiles' in units)}, after Holm's correction"
    )
    assumption = "tiles as independent, which says nothing about new patients"
    if "groups" in units:
        assumption = "groups as independent" + ", or tiles where no groups are known" * ("tiles" in units)
    if untestable_count := sum(decision.ci is None for decision in decisions):
        assumption += f"; {untestable_count} of them cannot be tested, for too few groups or tiles"
    scope = f"they do not compare recipes, since other seeds may give another result{REPEATS_HINT}"
    if seed_counts[-1] > 1:
        count = f"{seed_counts[0]} to {seed_counts[-1]}" if len(seed_counts) > 1 else seed_counts[0]
        scope = f"they allow for the variance over {count} seeds"
    return _make_pair_verdict(
        f"{conclusion}. {detail}. The tests took {assumption}; {scope}.", decisions, seed_counts[0]
    )


def _make_table_verdict(text: str, *, different: bool, testable: bool = True) -> Verdict:
    headline = _make_headline(different, testable, "over datasets")
    return Verdict(
        different=different, text=text, headline=headline, testable=testable, subject="models", population="datasets"
    )


def describe_two_columns(names: tuple[str, str], decision: Decision) -> Verdict:
    """Return the verdict on two models over datasets."""
    if decision.ci is None:
        return _make_table_verdict(_describe_untestable(names, decision), different=False, testable=False)
    conclusion = _describe_difference(names, decision)
    conclusion = conclusion if decision.different else conclusion[0].upper() + conclusion[1:]
    text = f"{conclusion}. A sign-flip test took the {decision.units} rows as independent."
    return _make_table_verdict(text, different=decision.different)


def describe_short_table(models: Sequence[ModelSummary], dataset_count: int) -> Verdict:
    """Return the verdict on a table with too few datasets for any test."""
    low, high = min(model.mean for model in models), max(model.mean for model in models)
    text = (
        f"Whether the models differ cannot be tested on {format_count(dataset_count, 'dataset')}: the tests need at "
        f"least three. Their mean scores run from {low:.4g} to {high:.4g}, and nothing is ruled out. To compare two "
        "models on one dataset, give their prediction files to `histotune compare`."
    )
    return _make_table_verdict(text, different=False, testable=False)


def describe_table(
    models: Sequence[ModelSummary],
    dataset_count: int,
    friedman: Friedman,
    pairs: Sequence[RankPair],
    tukey: Sequence[TukeyPair],
) -> Verdict:
    """Return the verdict on three or more models over datasets."""
    different = friedman.p_permutation < ALPHA
    test = f"Friedman's test by permutation, {format_p_value(friedman.p_permutation)}"
    conclusion = f"The {len(models)} models {'differ' if different else 'are not shown to differ'}"
    if significant := [pair for pair in pairs if pair.significant]:
        detail = _describe_significant_pairs(models, significant, len(pairs))
    elif different:
        detail = "No single pair is shown to differ (paired t tests with Holm's correction); "
        detail += _describe_largest_difference(tukey)
    else:
        detail = _describe_largest_difference(tukey)
        detail = detail[0].upper() + detail[1:]
    text = f"{conclusion} over {dataset_count} datasets ({test}). {detail}. The datasets were taken as independent."
    return _make_table_verdict(text, different=different)


def _describe_significant_pairs(models: Sequence[ModelSummary], significant: list[RankPair], pair_count: int) -> str:
    means = {model.name: model.mean for model in models}
    clauses = []
    for pair in sorted(significant, key=lambda pair: pair.p_paired)[:_MAX_NAMED_PAIRS]:
        worse, better = sorted((pair.a, pair.b), key=means.__getitem__)
        size, p = _format_amount(means[better] - means[worse], "+"), format_p_value(pair.p_paired_holm)
        clauses.append(f"{better} scores above {worse} ({size} on average, {p})")
    if len(significant) > len(clauses):
        clauses.append(f"and {len(significant) - len(clauses)} more")
    counts = f"{len(significant)} of {pair_count} pairs"
    return f"Paired t tests with Holm's correction separate {counts}: {'; '.join(clauses)}"


def _describe_largest_difference(tukey: Sequence[TukeyPair]) -> str:
    pair = max(tukey, key=lambda pair: abs(pair.difference))
    if pair.difference == 0:
        return "all models have the same mean score"
    sign, better, worse = (1, pair.a, pair.b) if pair.difference > 0 else (-1, pair.b, pair.a)
    text = f"the largest difference in mean score, {better} over {worse}, is {_format_amount(abs(pair.difference))}"
    if pair.ci is None:
        return f"{text} on every dataset"
    low, high = sorted(sign * limit for limit in pair.ci)
    # Tukey's interval must not exclude zero when the deciding tests do not.
    note = ", widened to reach zero" if low > 0 else ""
    return f"{text} (Tukey's {_format_interval((min(low, 0), high), 1 - ALPHA)}{note})"
