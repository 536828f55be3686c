import pytest

from histotune.core.csv_io import encode_csv, read_csv
from histotune.core.errors import InputError
from histotune.core.grouping import GroupField, link_groups
from histotune.core.identifiers import find_missing_values, find_patient_barcode, normalize_identifier
from histotune.core.prediction_tables import TableOptions, read_groups

IDENTITIES = [
    ["1", "001", "1.0", "1.00", "1,0", "１", "1.00E+00", " 1\u200b", "+1", "True"],
    ["S19-101", "S19.101", "s19_0101"],
    ["1000", "1,000", "1000.0"],
    ["P01", "p1", "P 01", "P-001", "P_1", "P\u00a001", "P\u200b01", "P–01", "P01.", "P1.0", "P #1", "\ufeffP01"],
    ["José Ruiz", "JOSE\u0301 RUIZ", "josé_ruiz", "JoséRuiz"],
    *([name] for name in ("CD8+", "CD8-", "CD8", "-1", "1-11", "11-1", "111", "1.1", "1.10", "0.5", "0.05", "P10")),
    *(
        [name]
        for name in (
            "3+4",
            "4+3",
            "<5",
            ">5",
            "+",
            "-",
            "ER-/PR+",
            "ER+/PR-",
            "1e3",
            "癌",
            "dose 0.5",
            "dose 0.05",
            "正常",
            "P1a",
        )
    ),
]


def test_spellings_of_one_identifier_share_a_key_that_no_other_has():
    keys = [{normalize_identifier(name) for name in spellings} for spellings in IDENTITIES]
    assert [len(spelling_keys) for spelling_keys in keys] == [1] * len(keys)
    assert len(set.union(*keys)) == len(keys)


@pytest.mark.parametrize(
    ("values", "are_identifiers", "expected"),
    [
        (["a", "#N/A", "nan", "NULL", "", "\u200b", "#REF!"], False, {"#N/A", "nan", "NULL", "", "\u200b", "#REF!"}),
        (["001", "002", "NA", "None", "-"], False, set()),
        (["0", "1", "NA"], False, {"NA"}),
        (["P1", "unknown", "None", "-"], True, {"unknown", "None", "-"}),
    ],
)
def test_missing_value_markers_are_found(values, are_identifiers, expected):
    assert find_missing_values(values, are_identifiers=are_identifiers) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("MSS/blk-AAA-TCGA-A6-2677-01Z-00-DX1.png", "TCGA-A6-2677"),
        ("tcga_a6_2677_01z/1.png", "TCGA-A6-2677"),
        ("tile1TCGA-AA-3501-01Z.png", "TCGA-AA-3501"),
        ("TCGA.A6.2677.01A", "TCGA-A6-2677"),
        ("x/C3L-00081-21_3.png", "C3L-00081"),
        ("01BR001-4ffefc66/0.png", "01BR001"),
        ("GTEX-1117F-0126_1.png", "GTEX-1117F"),
        ("NORM/NORM-TCGA-AEGEATCF.tif", ""),
        ("TCGA-COAD/tile-0001.png", ""),
    ],
)
def test_barcode_gives_the_patient(text, expected):
    assert find_patient_barcode(text) == expected


def link_columns(**columns):
    fields = [GroupField(role, role, values.split()) for role, values in columns.items()]
    return link_groups(fields, [""] * len(fields[0].values)).groups


def test_shared_patient_or_slide_connects_tiles():
    assert link_columns(patient="P1 p01 P2 P3 P4 P5", slide="a b b c d e") == ["P1", "P1", "P1", "P3", "P4", "P5"]
    assert link_columns(slide="case1_HE case1_PAS case2_HE case3_HE") == ["case1", "case1", "case2", "case3"]


def test_slides_numbered_within_each_patient_connect_nothing():
    assert link_columns(patient="P1 P1 P2 P2 P3", slide="1 2 1 2 1") == ["P1", "P1", "P2", "P2", "P3"]


def test_groups_keep_slide_names_unless_a_patient_has_several():
    slides = ["TCGA-AA-0001-01Z-00-DX1", "TCGA-AA-0002-01Z-00-DX1"]
    assert link_columns(slide=" ".join(slides)) == slides
    expected = ["TCGA-AA-0001", "TCGA-AA-0002", "TCGA-AA-0001"]
    assert link_columns(slide=" ".join([*slides, "TCGA-AA-0001-01Z-00-DX2"])) == expected


def count_groups(column_name, make_value):
    rows = [(f"{index}.png", index % 2, f"S{index // 2}", make_value(index // 4)) for index in range(24)]
    return len(
        set(
            read_groups(
                read_csv(encode_csv(["path", "label", "slide", column_name], rows), "t.csv"), 0, 1, TableOptions()
            )
        )
    )


@pytest.mark.parametrize("name", ["case_id", "case_submitter_id", "bcr_patient_barcode", "Donor", "ParticipantID"])
def test_patient_column_is_used(name):
    assert count_groups(name, str) == 6


def test_barcodes_are_used_in_a_column_of_any_name():
    assert count_groups("source", "TCGA-AA-{:04}-01A".format) == 6


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("who", "H{}"),
        *((name, "{}") for name in ("specimen", "study_no", "group", "hospital_number", "source_image", "dog", "患者")),
    ],
)
def test_possible_patient_column_raises(name, template):
    with pytest.raises(InputError, match=f"`{name}`, which may identify patients"):
        count_groups(name, template.format)


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("patient_age", "6{}"),
        ("magnification", "{}0X"),
        ("purity", "0.{}5"),
        ("offset", "{}00"),
        *((name, "{}") for name in ("votes", "pathologist_id", "reader_id", "roi_id")),
    ],
)
def test_attribute_column_is_ignored(name, template):
    assert count_groups(name, template.format) == 12


@pytest.mark.parametrize(
    "slides",
    [
        "P1-1 P1-2 P2-1 P3-1",
        "P1A P1B P2A P3A",
        "case1 case1_2 case2 case3",
        "S19-00001-A1 S19-00001-B1 S19-00002-A1 S19-00003",
        "S19-101 S19-101B S19-98 S19-99",
        "10251_HE 10251_Ki67 10252_HE 10253_HE",
        "12_1 12_10 13_1 14_1",
    ],
)
def test_numbered_slides_of_one_patient_share_a_group(slides):
    first, second, *others = link_columns(slide=slides)
    assert first == second and len({first, *others}) == 3


@pytest.mark.parametrize(
    "slides",
    [
        "P19-101 P19-102 P20-101 P21-101",
        "site1_1 site1_2 site2_1 site3_1",
        "TCGA-A6-A56B TCGA-A6-A56C TCGA-A7-A56B TCGA-A8-A56B",
        " ".join(f"{year}-{number:02}" for year in (2019, 2020, 2021) for number in range(9)),
    ],
)
def test_year_or_site_in_slide_name_is_not_a_patient(slides):
    assert len(set(link_columns(slide=slides))) == len(slides.split())


def test_blocks_of_one_accession_number_share_a_group_but_subjects_of_one_site_do_not():
    assert len(set(link_columns(patient="S19-001-A1 S19-001-B1 S19-002-A1 S19-003-A1"))) == 3
    assert len(set(link_columns(patient="101-01 101-02 102-01 103-01"))) == 4


@pytest.mark.parametrize(("column", "template"), [("slide", "A{}"), ("case_no", "{}")])
def test_short_names_that_several_patients_reuse_connect_nothing(column, template):
    rows = [(f"{index}.png", index % 2, template.format(index // 3), f"M{index}") for index in range(9)]
    table = read_csv(encode_csv(["path", "label", column, "mrn"], rows), "t.csv")
    assert read_groups(table, 0, 1, TableOptions()) == [f"M{index}" for index in range(9)]


def test_long_slide_name_under_three_patients_connects_them():
    patients = " ".join(f"P{index}" for index in range(9))
    assert len(set(link_columns(patient=patients, slide="S101 S101 S101 a b c d e f"))) == 7


@pytest.mark.parametrize(
    "template", ["a/case_{}_{}.png", "a/subject{}/{}.png", "case1/patient{}/{}", "slide_{}/{}", "a/P{:03}_x{}_y0.png"]
)
def test_groups_are_found_in_paths(template):
    paths = [template.format(index // 2, index) for index in range(8)]
    assert len(set(link_groups([], paths).groups)) == 4


@pytest.mark.parametrize(
    ("name", "template"), [("source_wsi", "{}"), ("subj", "{}"), ("site_patient_id", "{}"), ("tile_source", "{}.svs")]
)
def test_column_of_source_slides_or_qualified_patients_raises(name, template):
    with pytest.raises(InputError, match=f"`{name}`, which may identify patients"):
        count_groups(name, template.format)


@pytest.mark.parametrize("known_column", ["case_id", "group"])
def test_patient_column_that_joins_known_groups_raises(known_column):
    rows = [(f"{index}.png", index % 2, index // 2, index // 4) for index in range(24)]
    with pytest.raises(InputError, match="`pat_id`, which may identify patients"):
        read_groups(
            read_csv(encode_csv(["path", "label", known_column, "pat_id"], rows), "t.csv"), 0, 1, TableOptions()
        )
