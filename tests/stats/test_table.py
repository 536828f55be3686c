import json
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats
from statsmodels.stats.anova import AnovaRM

from histotune.core.errors import InputError
from histotune.stats.score_table import read_scores
from histotune.stats.table import compare_table
from histotune.stats.verdicts import format_p_value

SCORES = "dataset,A,B\nH1,0.93,0.96\nH2,0.88,0.92\nH3,0.90,0.94\nH4,0.93,0.94\nH5,0.90,0.92\n"
TIED = np.array([[0.9, 0.8, 0.8], [0.7, 0.6, 0.65], [0.95, 0.97, 0.9], [0.5, 0.4, 0.3]])


def compare_values(values):
    datasets, models = np.shape(values)
    return compare_table(list("ABCDEFGH"[:models]), [f"set {row}" for row in range(datasets)], values)


def test_friedman_matches_scipy_with_ties():
    result = compare_values(TIED).friedman
    assert (result.statistic, result.p) == pytest.approx(tuple(stats.friedmanchisquare(*TIED.T)))

    def sum_squared_rank_sums(*columns, axis):
        return sum(column.sum(axis) ** 2 for column in columns)

    ranks = stats.rankdata(TIED, axis=1).T
    exact = stats.permutation_test(ranks, sum_squared_rank_sums, permutation_type="samples", alternative="greater")
    assert (result.p_permutation, result.exact) == (pytest.approx(exact.pvalue), True)


def test_anova_matches_statsmodels():
    long = pd.DataFrame(TIED).reset_index().melt("index")
    reference, result = (
        AnovaRM(long, "value", "index", ["variable"]).fit().anova_table.iloc[0],
        compare_values(TIED).anova,
    )
    assert (result.f, *result.df, result.p) == pytest.approx(tuple(reference))


def test_ranks_and_medians():
    result = compare_values(TIED)
    assert [model.mean_rank for model in result.models] == [1.25, 2.125, 2.625]
    assert (result.models[0].median, result.models[0].median_ci, result.median_level) == (0.8, (0.5, 0.95), 0.875)
    longer = compare_values(np.arange(24).reshape(12, 2))
    assert longer.models[0].median_ci == tuple(stats.quantile_test(np.arange(0, 24, 2)).confidence_interval())


def test_post_hoc_test_matches_scipy_and_ignores_other_models():
    # D is above E by a little on seven datasets, and below it by more on three.
    noise = np.random.default_rng(0).normal(0, 0.005, (10, 4))
    values = np.array([0.95, 0.9, 0.85, 0.8]) + noise
    values = np.column_stack([values, values[:, 3] + np.repeat([-0.002, 0.004], [7, 3])])
    *others, last = compare_values(values).pairs
    assert (last.a, last.b, last.significant) == ("D", "E", False) and last.p_holm < 0.05
    assert last.p_paired == pytest.approx(stats.ttest_rel(values[:, 3], values[:, 4]).pvalue)
    assert all(pair.significant for pair in others)


def test_no_pair_is_significant_unless_friedman_rejects():
    result = compare_values([[5, 4, 3, 2, 1], [5, 3, 4, 1, 2], [2, 5, 4, 3, 1]])
    assert not result.verdict.different
    assert not any(pair.significant for pair in result.pairs)
    assert "95% interval" in result.verdict.text


def test_identical_rankings_do_not_separate_every_pair():
    result = compare_values([[0.3, 0.2, 0.1], [0.6, 0.5, 0.4], [0.9, 0.8, 0.7]])
    assert result.friedman.p_permutation == pytest.approx(1 / 36)
    assert [(pair.a, pair.b) for pair in result.pairs if pair.significant] == [("A", "C")]
    assert (result.anova.f, result.tukey[0].p) == (None, None)


def test_identical_columns_are_not_different():
    result = compare_values([[0.1] * 3, [0.2] * 3, [0.7] * 3])
    assert (result.friedman.p, result.friedman.p_permutation, result.verdict.different) == (1, 1, False)


@pytest.mark.parametrize("row_count", [1, 2])
def test_fewer_than_three_datasets_are_not_tested(row_count):
    result = compare_values([range(8)] * row_count)
    assert (result.friedman, result.verdict.different) == (None, False)
    assert "at least three" in result.verdict.text


@pytest.mark.parametrize("row_count", [5, 6])
def test_two_models_need_six_rows(row_count):
    result = compare_values([[0.5, 0.6 + row / 100] for row in range(row_count)])
    assert result.wilcoxon.p == result.decision.p == 2 / 2**row_count
    assert ("B scores higher than A" if row_count == 6 else "cannot be tested") in result.verdict.text
    assert result.verdict.testable == (row_count == 6)


def test_equal_decimal_differences_are_ties():
    result = compare_values([[0.3, 0.2], [0.1, 0.2], [0.9, 0.8], [0.6, 0.7]])
    assert (result.wilcoxon.statistic, result.paired_t.statistic) == (5, 0)


@settings(max_examples=20)
@given(arrays(float, st.tuples(st.integers(1, 6), st.integers(2, 3)), elements=st.sampled_from([0, 0.1, 0.2, 0.3, -1])))
def test_any_table_gives_strict_json_and_verdict(values):
    result = compare_values(values)
    json.dumps(asdict(result), allow_nan=False)
    assert "nan" not in result.verdict.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dataset,A\nx,1", "2 to 50 models"),
        ("dataset,A,B\n" + "".join(f"d{row},1,2\n" for row in range(201)), "1 to 200 datasets"),
        ("dataset,A,A\nx,1,2", "'A' occurs 2 times"),
        ("dataset,A,B\nx,1,2\nx,1,2", "'x' occurs 2 times"),
        ("dataset,A,B\nx,1,2\ny,,2", "line 3, column 'A'"),
        ("dataset,A,B\nx,1,2\nMean,1,2", "line 3.*summarizes other rows"),
        ("dataset,A,B,Average\nx,1,3,2", "'Average' summarizes"),
        (f"{SCORES}Grand Total,0.91,0.93", "line 7.*'Grand Total' summarizes"),
        (f"{SCORES}Macro avg.,0.91,0.93", "'Macro avg.' summarizes"),
        (f"{SCORES}All hospitals,0.91,0.93", "'All hospitals' summarizes"),
        (f"{SCORES}Ortalama,0.908,0.936", "'Ortalama' is the mean"),
        (f"{SCORES}Ortalama,0.908,0.936\nSapma,0.02,0.01", "'Ortalama' is the mean"),
        *((f"{SCORES}{name},0.91,0.93", f"'{name}' summarizes") for name in ("Gesamt", "Médiane", "加权平均")),
        ("dataset,external,A,B\nx,0,0.93,0.96\ny,1,0.88,0.92", "column 'external' holds '1'"),
        (f"{SCORES}Toplam,4.54,4.68", "'Toplam' is the sum"),
        ("dataset,A,B,C,M\nx,.91,.8,.6,.77\ny,.5,.9,.7,.7\nz,.2,.3,.85,.45", "'M' is the mean"),
        ("dataset,A,A_std,B\nx,0.9,0.01,0.8", "'A_std' summarizes"),
        *(
            (f"dataset,A,B,{name}\nx,0.9,0.8,0.1", "not a model")
            for name in ("A_se", "AStd", "A-B", "SD (A)", "95% CI")
        ),
        ("dataset,A,B,C\nw,.912,.8,.112\nx,.7,.75,-.05\ny,.83,.81,.02\nz,.6,.52,.08", "'C' appears to hold"),
        (f"{SCORES}MeanAUC,0.91,0.93", "'MeanAUC' summarizes"),
        ("dataset,n,A,B\nx,50,93.1,96.2", "'n' describes the datasets"),
        ("dataset,Fälle,A,B\nx,500,0.93,0.96\ny,70,0.88,0.92", "line 2, column 'Fälle' holds '500'"),
        ("dataset,Fälle,A,B\nx,500,93.1,96\ny,70,88,92", "line 2, column 'Fälle' holds '500'"),
        ("dataset,A,B,C\nx,87.1,0.93,0.96\ny,81.2,0.88,0.92", "column 'A' holds '87.1'.*one scale"),
        ("dataset,A,B,C\nx,87.1,93,96\ny,81.2,0.88,92", "line 3, column 'B' holds '0.88'"),
        (f"{SCORES}H6,91.5,93.5", "line 7.*one scale"),
        ("dataset,,B\nx,1,2", "column 2 has no name"),
        ("A,B,C\n0.1,0.2,0.3", "'0.1' may be a score"),
        ("x,0.1,0.2\ny,0.3,0.4", "must start with a header"),
        *((f"{name},x,y\nA,1,2", "Transpose") for name in ("Model", "model_name", "Method", "Backbone")),
        *((f"{SCORES}{name},0.91,0.93", "summarizes") for name in ("Pooled (n=500)", "All data", "Macro", "Averages")),
        *((f"dataset,A,B,{name}\nx,0.9,0.8,0.1", "is not a model") for name in ("A_lower", "pval", "prevalence")),
    ],
    ids=lambda value: value[:24],
)
def test_invalid_table_raises_input_error(text, message):
    with pytest.raises(InputError, match=message):
        compare_table(*read_scores(text.encode(), "t.csv"))


@pytest.mark.parametrize("text", ["A,Data set,B\n1,7,2", ",A,B\n7,1,2"])
def test_dataset_column_is_detected(text):
    assert read_scores(text.encode(), "t.csv") == (["A", "B"], ["7"], [[1, 2]])


@pytest.mark.parametrize(
    "text",
    [",dataset,A,B\n0,x,1,2", ",cohort,A,B\n1,x,1,2", ",Unnamed: 0,dataset,A,B\n0,4,x,1,2", "#,site,A,B\n1,x,1,2"],
)
def test_row_index_column_is_skipped(text):
    assert read_scores(text.encode(), "t.csv") == (["A", "B"], ["x"], [[1, 2]])


@pytest.mark.parametrize(
    ("means", "deviation", "digits"),
    [((0.9, 0.9), 0.03, 2), ((0.1, 0.8, 0.9), 0.03, 3), ((80, 85, 90), 3, 0), ((18, 12, 6, 0, 0), 1, 2)],
)
def test_valid_tables_are_rarely_rejected(means, deviation, digits):
    rng, rejected_count = np.random.default_rng(0), 0
    header = ",".join(["dataset", "Mean Teacher", "mean pooling", "ViT-N", "D", "E"][: len(means) + 1])
    for row_count in rng.integers(6, 12, 200):
        values = rng.normal(means, deviation, (row_count, len(means))).round(digits)
        lines = [header, *(",".join([f"site {index}", *map(str, row)]) for index, row in enumerate(values))]
        try:
            read_scores("\n".join(lines).encode(), "t.csv")
        except InputError:
            rejected_count += 1
    assert rejected_count <= 2


@pytest.mark.parametrize("name", ["TCGA overall survival", "SD-198", "ALL-IDB"])
def test_dataset_name_may_contain_a_summary_word(name):
    assert read_scores(f"dataset,A,B\n{name},1,2".encode(), "t.csv")[1] == [name]


@pytest.mark.parametrize("name", ["SD-MIL", "Diff-MIL", "CNN-SE", "CNN-ViT", "CNN + ViT"])
def test_model_name_may_contain_a_statistic_or_other_models(name):
    assert read_scores(f"dataset,CNN,ViT,{name}\nx,0.9,0.8,0.7".encode(), "t.csv")[0][-1] == name


def test_missing_score_raises_input_error():
    with pytest.raises(InputError, match="'B' has none on 'set 1'"):
        compare_values([[1, 2], [1, None]])


def test_p_value_is_not_rounded_across_alpha():
    assert [format_p_value(p) for p in (0.04996, 0.0504, 0.123, 1e-9)] == [
        "p = 0.04996",
        "p = 0.05",
        "p = 0.12",
        "p < 0.001",
    ]
