from dataclasses import replace

import numpy as np
import pytest

from histotune.core.errors import InputError
from histotune.core.prediction_tables import TableOptions
from histotune.core.predictions import Predictions

PREDICTIONS = Predictions(
    classes=("=TUM", "<b>tumör</b>", "001"),
    paths=("a;b.png", "-c,d.png", "NA"),
    groups=("007", "007", "+1"),
    labels=np.array([0, 1, -1]),
    predicted=np.array([0, 2, 2]),
    probabilities=np.array([[0.7, 0.2, 0.1], [0.25, 0.25, 0.5], [0, 0, 1]], dtype=np.float32),
)


def parse_predictions(text, **options):
    return Predictions.from_csv(text.encode(), "p.csv", TableOptions(**options))


def test_csv_round_trip():
    assert PREDICTIONS.to_csv().decode().startswith("path,group,label,predicted,p_=TUM,p_<b>tumör</b>,p_001\n")
    parsed = Predictions.from_csv(PREDICTIONS.to_csv(), "p.csv")
    assert (parsed.classes, parsed.paths, parsed.groups) == (PREDICTIONS.classes, PREDICTIONS.paths, PREDICTIONS.groups)
    assert (parsed.labels.tolist(), parsed.predicted.tolist()) == ([0, 1, -1], [0, 2, 2])
    assert parsed.probabilities == pytest.approx(PREDICTIONS.probabilities, abs=1e-6)


def test_batches_can_be_appended():
    parsed = Predictions.from_csv(
        PREDICTIONS.to_csv() + replace(PREDICTIONS, paths=("x", "y", "z")).to_csv(header=False), "p.csv"
    )
    assert parsed.paths == (*PREDICTIONS.paths, "x", "y", "z")


def test_confusion_matrix_excludes_unlabelled_tiles():
    assert PREDICTIONS.compute_confusion_matrix().tolist() == [[1, 0, 0], [0, 0, 1], [0, 0, 0]]


def test_groups_and_probabilities_are_optional():
    parsed = Predictions.from_csv(
        replace(PREDICTIONS, groups=None, probabilities=None, labels=np.arange(3)).to_csv(), "p.csv"
    )
    assert (parsed.groups, parsed.probabilities, parsed.classes) == (None, None, tuple(sorted(PREDICTIONS.classes)))


def test_alternative_column_names_and_case_are_accepted():
    parsed = parse_predictions(
        "Run 3\nPrediction;File Name;Y_TRUE;Slide;Patient;P_tum;P_STR\nTUM;a;TUM;s;p;90%;10%\nSTR;b;tum;t;p;0,2;0,8"
    )
    assert (parsed.classes, parsed.groups) == (("TUM", "STR"), ("p", "p"))
    assert parsed.compute_confusion_matrix().tolist() == [[1, 1], [0, 0]]
    assert parsed.probabilities.tolist() == [[0.9, 0.1], [0.2, 0.8]]


def test_classes_are_case_sensitive_if_probability_columns_differ_by_case():
    assert parse_predictions("path,label,predicted,p_a,p_A\nx,a,A,0,1").compute_confusion_matrix().tolist() == [
        [0, 1],
        [0, 0],
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\nx,a", "no column 'predicted'"),
        ("path,label,predicted", "no tiles"),
        ("path,label,predicted\nx,a,a\ny,a,", "line 3, column 'predicted' is empty"),
        ("path,label,predicted\nx,a,a\ny,a,#N/A", "line 3, column 'predicted' holds the missing value"),
        ("path,label,predicted\nx,tumor,0\ny,stroma,1", "predicts '0', '1', but its labels are 'stroma', 'tumor'"),
        ("path,label,predicted\nx,1,0\ny,2,1", "predicts '0', but its labels are '1', '2'"),
        ("path,label,predicted\nx,0,0.12\ny,1,0.97", "predicts '0.12', '0.97'"),
        ("path,label,predicted\nx,tumor,tumor\ny,tumor,tumour", "predicts 'tumour'"),
        ("path,sample,label,predicted\nw,s,a,a\nx,s,a,a\ny,t,a,a\nz,u,a,a", "may identify patients"),
        ("path,label,predicted,p_a,p_b\nx,a,c,1,0", "line 2, column 'predicted' holds 'c'"),
        ("path,label,predicted,p_a,p_b\nx,a,a,nan,0", "line 2, column 'p_a' must be a number"),
        ("path,label,predicted,p_a,p_a\nx,a,a,1,0", "more than one column named 'p_a'"),
    ],
)
def test_invalid_file_raises_input_error(text, message):
    with pytest.raises(InputError, match=message):
        parse_predictions(text)


def test_binary_sensitivity_and_specificity_are_those_of_positive_class():
    rows = ["tumor,tumor,0.1,0.9"] * 4 + ["normal,normal,0.8,0.2"] * 3 + ["normal,tumor,0.4,0.6"]
    lines = ["path,label,predicted,p_normal,p_tumor", *(f"{index},{row}" for index, row in enumerate(rows))]
    predictions = parse_predictions("\n".join(lines))
    scores, inverted = predictions.compute_scores(), predictions.compute_scores("normal")
    assert (scores["sensitivity"], scores["specificity"], scores["auroc"]) == (1, 0.75, 1)
    assert (inverted["sensitivity"], inverted["specificity"]) == (0.75, 1)
    assert "loss" not in replace(predictions, probabilities=None).compute_scores()


def test_spellings_of_one_class_are_merged():
    parsed = parse_predictions("path,label,predicted\nw,0,0.0\nx,1,1.00\ny,01,1\u200b\nz,nan,0")
    assert parsed.compute_confusion_matrix().tolist() == [[1, 0], [0, 2]]


def test_one_probability_column_is_enough_for_two_classes():
    parsed = parse_predictions("path,label,predicted,p_A\nx,a,a,0.75\ny,b,b,0")
    assert parsed.probabilities.tolist() == [[0.75, 0.25], [0, 1]]


def test_predicted_class_may_be_absent_from_labels():
    assert parse_predictions("path,label,predicted\nx,a,a\ny,a,b").classes == ("a", "b")


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("patient", ("P1", "p01", "P2")),
        ("case_id", ("1", "1.0", "2")),
        ("P_ID", ("1", "1", "2")),
        ("slide", ("TCGA-AA-0001-01Z-00-DX1", "TCGA-AA-0001-11A-01-TS1", "TCGA-AA-0002-01Z-00-DX1")),
    ],
)
def test_groups_are_inferred_as_for_a_manifest(column, values):
    rows = [f"{index}.png,{value},a,a" for index, value in enumerate(values)]
    first, second, third = parse_predictions("\n".join([f"path,{column},label,predicted", *rows])).groups
    assert first == second != third


def test_groups_of_a_run_are_read_verbatim():
    assert Predictions.from_csv(b"path,group,label,predicted\nx,P1,a,a\ny,p1,a,a", "p.csv").groups == ("P1", "p1")


def test_boolean_predictions_match_numeric_labels():
    parsed = parse_predictions("path,label,predicted\nx,0,False\ny,1,True\nz,1,False")
    assert parsed.compute_confusion_matrix().tolist() == [[1, 0], [1, 1]]


@pytest.mark.parametrize(("column", "values"), [("split", ("train", "test", "test")), ("is_test", (0, 1, 1))])
def test_file_with_several_splits_needs_the_split_option(column, values):
    text = "\n".join([f"path,label,predicted,{column}", *map("{},a,a,{}".format, "xyz", values)])
    with pytest.raises(InputError, match="--split test  reads 2 of 3 tiles"):
        parse_predictions(text)
    with pytest.raises(InputError, match="has no val tiles"):
        parse_predictions(text, split="val")
    assert parse_predictions(text, split="test").paths == ("y", "z")
    assert parse_predictions(text, split="all").paths == ("x", "y", "z")


def test_possible_patient_in_paths_raises_with_a_pattern():
    rows = [f"a/1025{index // 2}/{index}.png,a,a" for index in range(8)]
    text = "\n".join(["path,label,predicted", *rows])
    with pytest.raises(InputError, match=r"--group '(.*)'  reads 4 groups") as raised:
        parse_predictions(text)
    assert len(set(parse_predictions(text, group=str(raised.value).split("'")[1]).groups)) == 4
    assert parse_predictions(text, patient_column="").groups is None
    assert parse_predictions("\n,".join(["group,path,label,predicted", *rows])).groups is None


@pytest.mark.parametrize("header", ["path,obs,pred", "path,truth,.pred_class", "filename,gt,pred_label"])
def test_column_names_of_other_libraries_are_read(header):
    parsed = parse_predictions(f"{header}\na.png,x,y\nb.png,y,y\nc.png,x,x")
    assert (parsed.labels.tolist(), parsed.predicted.tolist()) == ([0, 1, 0], [1, 1, 0])
