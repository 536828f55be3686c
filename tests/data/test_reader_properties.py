"""Whenever the reader accepts a source, its classes are the true ones and no identified patient is in two splits."""

import random
import re
import shlex
from collections import Counter
from itertools import product

from histotune.core.csv_io import encode_csv
from histotune.core.errors import InputError

CASE_COUNT = 180
CLASS_NAMES = [
    ("normal", "tumor"),
    ("0", "1"),
    ("MSI", "MSS"),
    ("CD8+", "CD8-"),
    ("Benign", "Gleason 3", "Gleason 4"),
    ("G1", "G2", "G3"),
    ("01_TUMOR", "02_STROMA"),
    ("p16", "p53", "p63"),
]
PATIENT_SPELLINGS = [
    ("P{:02}", "p{:02}", "P {:02}", "P-{}", "P{}.0", "P\u200b{:02}"),
    ("70{:03}", "70{:03}.0", "070{:03}"),
    ("patient_{}", "Patient {}", "patient{:03}"),
    ("case{}", "Case-{}"),
    ("B17-2{:03}", "b17_2{:03}", "B17.2{:03}"),
    ("S19-{:05}-A1", "S19-{:05}-B1", "S19-{:05}C"),
    ("TCGA-AA-{:04}", "tcga-aa-{:04}", "TCGA-AA-{:04}-01Z-00-DX1", "TCGA-AA-{:04}-01A-01-TS2"),
    ("C3L-{:05}-21", "C3L-{:05}-22"),
]
PATH_TEMPLATES = [
    "{label}/P{patient:03}_x{tile}_y0_{index}.png",
    "{label}/102{patient:02}_idx5_x{tile}01_y51_{index}.png",
    "{label}/SOB_B_A-14-225{patient:02}AB-40-{index}.png",
    "{label}/tile{tile}TCGA-AA-35{patient:02}-01Z_{index}.png",
    "{label}/{patient}_{index}.png",
    "{label}/102{patient:02}/{index}.png",
    "{split}/{label}/H{patient}-{index}.png",
]
EXTRA_LEVELS = [("batch1", "batch2", "batch3"), ("20X", "40X"), ("images",), ("site_a", "site_b"), ("2021", "2022")]
PATH_COLUMNS = ["path", "File Name", "image_id", "images", "id", "location"]
LABEL_COLUMNS = ["label", "Class", "diagnosis", "Majority Vote Label", "Befund"]
PATIENT_COLUMNS = [
    "patient",
    "Patient ID",
    "case_submitter_id",
    "donor",
    "PID",
    "subject_code",
    "Patientennummer",
    "who",
    "hospital_number",
    "source_image",
]


def draw_tiles(generator):
    """Return (patient index, a spelling of the patient, class) for each tile."""
    classes, spellings = generator.choice(CLASS_NAMES), generator.choice(PATIENT_SPELLINGS)
    spellings = generator.sample(spellings, generator.randint(1, len(spellings)))
    has_all_classes = generator.random() < 0.5
    return [
        (
            patient,
            generator.choice(spellings).format(patient),
            classes[(patient + index * has_all_classes) % len(classes)],
        )
        for patient, index in product(range(1, 13), range(3))
    ]


def write_directories(generator, tiles, root):
    levels = ["class", "patient", *generator.sample(["extra", "split", "slide"], generator.randint(0, 2))]
    generator.shuffle(levels)
    if "slide" in levels:  # Slides are numbered within their patient.
        levels.remove("slide")
        levels.insert(levels.index("patient") + 1, "slide")
    extra_names, prefix = generator.choice(EXTRA_LEVELS), generator.choice(["", "CRC_DX_"])
    wrapper, paths = generator.choice(["", "export/"]), []
    for index, (patient, spelling, label) in enumerate(tiles):
        names = {"class": label, "patient": spelling, "extra": generator.choice(extra_names)}
        names |= {"split": prefix + ("test" if patient > 9 else "train"), "slide": f"slide{index % 2}"}
        paths.append(f"{wrapper}{'/'.join(names[level] for level in levels)}/{index}.png")
    return root, paths


def write_manifest(generator, tiles, root):
    header = [*map(generator.choice, (PATH_COLUMNS, LABEL_COLUMNS, PATIENT_COLUMNS)), "slide_id", "x"]
    header += ["is_test", "reader_id"]
    columns = [0, 1, 2, *generator.sample([3, 4, 5, 6], generator.randint(0, 3))]
    slide_template = (
        generator.choice(["S{patient}-{number}", "A{block}"]) if header[2] == "patient" else "S{patient}-{number}"
    )
    generator.shuffle(columns)
    template, rows = generator.choice(["images/{}.png", "{}.png", "{}"]), []
    for index, (patient, spelling, label) in enumerate(tiles):
        label = generator.choice([label, f"{label}.0", str(label == "1")]) if label.isdigit() else label
        slide = slide_template.format(patient=patient, number=index % 2, block=patient // 4)
        rows.append([template.format(index), label, spelling, slide, 224 * (index % 3), patient > 9, index % 5])
    header, *rows = ([row[column] for column in columns] for row in (header, *rows))
    root.mkdir()
    (root / "labels.csv").write_bytes(encode_csv(header, rows))
    return root / "labels.csv", [f"images/{index}.png" for index in range(len(tiles))]


def write_patients_in_paths(generator, tiles, root):
    template = generator.choice(PATH_TEMPLATES)
    paths = [
        template.format(
            label=label, patient=patient, tile=index % 3, index=index, split="test" if patient > 9 else "train"
        )
        for index, (patient, _, label) in enumerate(tiles)
    ]
    if generator.random() < 0.5:
        return root, paths
    root.mkdir()
    rows = [(path, label) for path, (_, _, label) in zip(paths, tiles, strict=True)]
    (root / "labels.csv").write_bytes(encode_csv(["path", "label"], rows))
    return root / "labels.csv", paths


def load_by_following_errors(load_dataset, source):
    """Return the dataset, or None, and the options: each is the first that an error offered, and must be right too."""
    options = {}
    for _ in range(3):
        try:
            return load_dataset(source, **options), options
        except InputError as error:
            offer = re.search(r"--(layout|columns|group) (.+?)  reads", str(error))
            if offer is None:
                break
            options[offer[1]] = shlex.split(offer[2])[0]
    return None, options


def test_accepted_source_has_true_classes_and_no_patient_leak(tmp_path, write_tile, load_dataset):
    outcomes = Counter()
    for seed in range(CASE_COUNT):
        generator, root = random.Random(seed), tmp_path / str(seed)
        tiles = draw_tiles(generator)
        source, paths = (write_directories, write_manifest, write_patients_in_paths)[seed % 3](generator, tiles, root)
        for path in paths:
            write_tile(root / path)
        dataset, options = load_by_following_errors(load_dataset, source)
        outcomes["rejected" if dataset is None else "declared" if options else "accepted"] += 1
        if dataset is None:
            continue
        truth = [tiles[int(re.search(r"(\d+)\.png$", path)[1])] for path in dataset.tiles.paths]
        context = f"seed {seed}: {paths[:2]}, {dataset.scanned_source.roles}"
        assert len(truth) == len(tiles), context
        actual = [dataset.classes[label].removesuffix(".0") for label in dataset.tiles.labels]
        assert actual == [label for _, _, label in truth], context
        assert len({(patient, split) for (patient, _, _), split in zip(truth, dataset.splits, strict=True)}) == 12, (
            context
        )
        assert dataset.to_record().groups == 12, context
        if "test" in paths[-1].lower() or (source.is_file() and "is_test" in source.read_text()):
            assert [split == "test" for split in dataset.splits] == [patient > 9 for patient, _, _ in truth], context
    assert outcomes["accepted"] > CASE_COUNT / 3 and outcomes["rejected"] < CASE_COUNT / 6, outcomes
