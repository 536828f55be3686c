import re
from itertools import product

import pytest

from histotune.core.path_groups import apply_group_pattern, find_group_candidates

NAMES = ("anna", "bert", "carl", "dora", "emil", "fritz")


def find_candidates(template, groups=""):
    """Return the tiles as (patient, path), and the candidates, for 6 patients with 4 tiles in each of 2 classes."""
    tiles = [
        {"p": patient, "c": label, "t": tile, "i": index, "name": NAMES[patient], "x": 224 * tile, "y": 224 * patient}
        for index, (patient, label, tile) in enumerate(product(range(6), ("normal", "colon_tumor"), range(4)))
    ]
    paths, labels, groups = ([text.format(**tile) for tile in tiles] for text in (template, "{c}", groups))
    candidates = find_group_candidates(paths, labels, groups, includes_directories=True)
    return [tile["p"] for tile in tiles], paths, candidates


@pytest.mark.parametrize(
    ("template", "groups"),
    [
        ("{c}/1025{p}_idx5_x{x}_y1_class0.png", ""),
        ("{c}/SOB_B_A-14-2254{p}AB-40-00{t}.png", ""),
        ("{c}/{p}_{t}.png", ""),
        ("{c}/{i:07}_0_K{p}.png", ""),
        ("{c}/{name} ({t}).png", ""),
        ("{c}/tile_1025{p}_{t}.png", ""),
        ("{c}/img_00{p}_aug{t}.png", ""),
        ("{c}/H{p} [x={x},y=0].png", ""),
        ("{c}_B{p}_{t}.png", ""),
        ("{c}/1025{p}/{i}.png", ""),
        ("batch{t}/{name}/{c}/{i}.png", ""),
        ("{c}/1025{p}_{i}.png", "S{p}{c}"),
    ],
)
def test_first_candidate_finds_the_patients(template, groups):
    patients, paths, (first, *_) = find_candidates(template, groups)
    values = apply_group_pattern(re.compile(first.pattern), paths)
    assert len(first.names) == len(set(values)) == len(set(zip(values, patients, strict=True))) == 6


@pytest.mark.parametrize(
    ("template", "groups"),
    [
        ("{c}/img_{i:03}.png", ""),
        ("{c}_{p}{t}.png", ""),
        ("{c}/{x}_{y}.png", ""),
        ("{c}/tile_{p}_{t}.png", ""),
        ("{c}/row_{p}_col_{t}.png", ""),
        ("{c}/x{p}_y{t}.png", ""),
        ("{c}/{i:X}_CRC-Prim-HE-0{p}_009.tif_Row_1_Col_{t}.tif", ""),
        ("{c}/{p}/TUM-TCGA-AEKWGDVR.tif", ""),
        ("00000{p}/{i}.png", ""),
        ("{c}/S{p}/{t}_{t}.png", "S{p}"),
        ("{c}/S{p}/DSC0471{t}_{p}{t}.png", "S{p}"),
    ],
)
def test_names_without_further_patients_give_no_candidate(template, groups):
    assert find_candidates(template, groups)[2] == []


def test_code_that_directories_divide_is_a_candidate():
    patients, paths, (first, *_) = find_candidates("{c}/scan{t}/GT2{p}018{p}{p}-{t}.png", "scan{t}")
    values = apply_group_pattern(re.compile(first.pattern), paths)
    assert len(set(values)) == len(set(zip(values, patients, strict=True))) == 6
