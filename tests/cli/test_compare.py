import json
import os
import subprocess
import sys

import pytest

from histotune.cli import main

TABLE = "dataset,A,B,C\nx,0.91,0.85,0.8\ny,0.725,0.7,0.71\nz,0.99,0.95,0.9\n"


@pytest.fixture
def run_command(capsys):
    def run_command(*args):
        assert main([str(arg) for arg in args]) == 0
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in args else output

    return run_command


@pytest.fixture
def prediction_files(tmp_path):
    """Model b misclassifies two tiles of each of seven patients."""
    for name, error_count in (("a", 0), ("b", 14)):
        rows = [f"t{n}.png,p{n % 7},{'xy'[n % 2]},{'xy'[(n + (n < error_count)) % 2]},0.25,0.75\n" for n in range(70)]
        (tmp_path / f"{name}.csv").write_text("path,group,label,predicted,p_x,p_y\n" + "".join(rows))
    return tmp_path / "a.csv", tmp_path / "b.csv"


def rewrite_as_spreadsheet_export(path):
    header, *rows = path.read_text().replace(",", ";").replace(";0.", ";0,").splitlines()
    path.write_text("\r\n".join(["Results, May", "", header, ";;;", *rows, ""]), encoding="utf-8-sig", newline="")


def find_pair(rows, a, b):
    return next(row for row in rows if {row["a"], row["b"]} == {a, b})


def test_baytune_mcc_table_matches_reference(run_command, shared):
    result = run_command("stats", shared / "tables/baytune-mcc.csv", "--json")
    friedman = result["friedman"]
    assert (round(friedman["statistic"], 3), friedman["df"], round(friedman["p"], 4)) == (13.606, 7, 0.0586)
    assert friedman["p_permutation"] == pytest.approx(0.0244, abs=0.001)
    for a, b, expected in [
        ("DenseNet201", "EfficientNetV2S", (0.0015, 0.0429, False)),
        ("ResNet50V2", "EfficientNetV2S", (0.0030, 0.0820, False)),
        ("DenseNet201", "NASNetMobile", (0.0076, 0.1978, False)),
    ]:
        row = find_pair(result["pairs"], a, b)
        assert (round(row["p"], 4), round(row["p_holm"], 4), row["significant"]) == expected
    assert result["verdict"]["different"] is True
    assert "No single pair is shown to differ" in result["verdict"]["text"]


def test_baytune_robustness_table_matches_reference(run_command, shared):
    result = run_command("stats", shared / "tables/baytune-robustness.csv", "--json")
    anova = result["anova"]
    assert (round(anova["f"], 3), anova["df"], round(anova["eta_squared"], 3)) == (3.317, [7, 14], 0.526)
    assert [round(anova[key], 4) for key in ("p", "epsilon", "p_corrected")] == [0.0268, 0.2016, 0.1776]
    shapiro = sorted(round(model["shapiro"]["p"], 3) for model in result["models"])
    assert (shapiro[0], shapiro[-1]) == (0.088, 1)
    tukey = find_pair(result["tukey"], "DenseNet201", "MobileNet")
    assert (round(tukey["difference"], 3), round(tukey["se"], 4), round(tukey["t"], 2)) == (0.146, 0.0304, 4.80)
    assert min(row["p"] for row in result["tukey"]) > 0.05


def test_hybrid_recall_table_matches_reference(run_command, shared):
    result = run_command("stats", shared / "tables/hybrid-recall.csv", "--json")
    assert result["wilcoxon"]["p"] == 0.6875
    # The baseline is the first column, and is the lower.
    assert (round(result["paired_t"]["statistic"], 3), round(result["paired_t"]["p"], 3)) == (-0.618, 0.554)
    assert result["verdict"]["different"] is False


def test_spreadsheet_table_matches_plain_csv(run_command, tmp_path):
    (path := tmp_path / "t.csv").write_text(TABLE)
    expected = run_command("stats", path, "--json")
    rewrite_as_spreadsheet_export(path)
    assert run_command("stats", path, "--json") == expected
    path.write_text("DATASET,A,B,C\nx,91%,85%,80%\ny,72.5%,70%,71%\nz,99%,95%,90%\n")
    assert run_command("stats", path, "--json") == expected


def test_spreadsheet_predictions_match_plain_csv(run_command, prediction_files):
    expected = run_command("compare", *prediction_files, "--json")
    assert (expected["a"]["mcc"], expected["b"]["g_mean"]) == (1, pytest.approx(0.8))
    assert expected["a"]["mcc_ci"][0] < expected["a"]["mcc_ci"][1] == 1
    assert expected["b"]["g_mean_ci"][0] < 0.8 < expected["b"]["g_mean_ci"][1]
    assert [expected[test]["p"] for test in ("mcnemar", "wilcoxon", "sign_flip")] == [2 / 2**14, 0.5, 2 / 2**7]
    assert expected["verdict"]["different"] is True
    rewrite_as_spreadsheet_export(prediction_files[1])
    assert run_command("compare", *prediction_files, "--json") == expected


def test_text_output_starts_with_verdict(run_command, prediction_files, tmp_path):
    text = run_command("compare", *prediction_files)
    assert text.startswith("Of these two trained models, a has a higher balanced accuracy than b, by 20.0 percentage")
    assert "14 against 0" in text
    (path := tmp_path / "t.csv").write_text(TABLE)
    assert "Friedman, by permutation" in run_command("stats", path)
    path.write_text("dataset,A,B\nx,2,1\ny,3,2\nz,4,3\n")
    assert run_command("stats", path).splitlines()[-1].split() == ["Paired", "t", "undefined", "undefined"]


def test_files_with_equal_names_are_named_by_path(run_command, prediction_files):
    (directory := prediction_files[0].parent / "other").mkdir()
    other = prediction_files[1].rename(directory / "a.csv")
    assert run_command("compare", prediction_files[0], other, "--json")["b"]["name"] == str(other)


def test_missing_file_exits_with_status_two(tmp_path, capsys):
    assert main(["stats", str(tmp_path / "none.csv")]) == 2
    assert capsys.readouterr().err.count("\n") == 1


def test_compare_imports_no_slow_library(prediction_files):
    code = "import sys; from histotune.cli import main; assert main(sys.argv[1:]) == 0; print(*sys.modules)"
    output = subprocess.run(
        [sys.executable, "-c", code, "compare", *prediction_files], capture_output=True, text=True, check=True
    )
    assert not {"torch", "ray", "pandas", "statsmodels", "scipy.stats"} & set(output.stdout.splitlines()[-1].split())


def write_predictions(path, header, rows):
    path.write_text("\n".join([f"path,{header}", *(f"t{index}.png,{row}" for index, row in enumerate(rows))]))
    return path


def test_imbalanced_verdict_favours_model_that_finds_rare_class(run_command, tmp_path):
    rows = ["tumor,tumor"] * 19 + ["tumor,normal"] + ["normal,tumor"] * 50 + ["normal,normal"] * 930
    detector = write_predictions(tmp_path / "detector.csv", "label,predicted", rows)
    constant = write_predictions(
        tmp_path / "constant.csv", "label,predicted", ["tumor,normal"] * 20 + ["normal,normal"] * 980
    )
    for flags, metric, sign in (
        ((), "balanced_accuracy", 1),
        (("--metric", "mcc"), "mcc", 1),
        (("--metric", "accuracy"), "accuracy", -1),
    ):
        result = run_command("compare", detector, constant, *flags, "--json")
        assert (result["decision"]["metric"], result["verdict"]["different"]) == (metric, True)
        assert sign * result["decision"]["difference"] > 0
    assert [result["a"][key] for key in ("positive", "sensitivity", "specificity")] == ["tumor", 19 / 20, 930 / 980]
    assert "Sensitivity (normal)" in run_command("compare", detector, constant, "--positive", "Normal")


def test_float_predictions_match_integer_predictions(run_command, tmp_path):
    floats = write_predictions(tmp_path / "a.csv", "label,predicted", ["0,0.0", "1,1.0", "1,0.0"])
    integers = write_predictions(tmp_path / "b.csv", "label,predicted", ["0.0,0", "1.0,1", "1.0,1"])
    result = run_command("compare", floats, integers, "--json")
    assert (result["a"]["accuracy"], result["b"]["accuracy"]) == (2 / 3, 1)


def test_patient_spellings_do_not_double_the_groups(run_command, tmp_path):
    patients = [f"{'Pp'[index % 2]}{index % 5}" for index in range(100)]
    a = write_predictions(tmp_path / "a.csv", "Case ID,label,predicted", [f"{name},x,x" for name in patients])
    rows = [f"{name},x,{'xy'[index < 30]}" for index, name in enumerate(patients)]
    result = run_command("compare", a, write_predictions(tmp_path / "b.csv", "patient,label,predicted", rows), "--json")
    assert (result["decision"]["units"], result["decision"]["p"], result["verdict"]["testable"]) == (5, 2 / 2**5, False)


@pytest.mark.parametrize("row", ["a,a,2.5,-1", "a,a,90,10"])
def test_probability_metric_rejects_other_values(tmp_path, capsys, row):
    path = str(write_predictions(tmp_path / "a.csv", "label,predicted,p_a,p_b", [row]))
    assert main(["compare", path, path, "--metric", "loss"]) == 2
    assert "needs class probabilities" in capsys.readouterr().err


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_closed_pipe_exits_quietly(tmp_path, unbuffered):
    (path := tmp_path / "t.csv").write_text("dataset,A,B\nx,2,1\n")
    reader, writer = os.pipe()
    os.close(reader)
    command, environment = (
        [sys.executable, "-m", "histotune", "stats", path],
        os.environ | {"PYTHONUNBUFFERED": unbuffered},
    )
    process = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, env=environment, timeout=60)
    os.close(writer)
    assert (process.returncode, process.stderr) == (141, b"")
