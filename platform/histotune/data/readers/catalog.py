"""The catalog of public datasets, and their download."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from histotune.core.errors import InputError
from histotune.core.formatting import format_bytes, format_truncated_list
from histotune.core.paths import get_home_directory
from histotune.data.cache import build_once, check_free_space
from histotune.data.progress import ProgressBar
from histotune.data.readers.formats.archives import extract_zip

HOST = "https://zenodo.org"


@dataclass(frozen=True, kw_only=True)
class CatalogEntry:
    """The Zenodo archive of a public dataset, and its published properties."""

    record: int
    archive: str
    bytes: int
    md5: str
    classes: dict[str, int]
    """The tile count of each class."""
    mpp: float
    cohort: str
    """Datasets of different cohorts share no patient."""
    credit: str

    @property
    def url(self) -> str:
        """The archive's download address."""
        return f"{HOST}/records/{self.record}/files/{self.archive}?download=1"


def _make_2018_entry(archive: str, size_bytes: int, md5: str, cohort: str, counts: tuple[int, ...]) -> CatalogEntry:
    return CatalogEntry(
        record=1214456,
        archive=archive,
        bytes=size_bytes,
        md5=md5,
        classes=dict(zip(("ADI", "BACK", "DEB", "LYM", "MUC", "MUS", "NORM", "STR", "TUM"), counts, strict=True)),
        mpp=0.5,
        cohort=cohort,
        credit="Kather, Halama and Marx (2018), doi:10.5281/zenodo.1214456. CC BY 4.0.",
    )


_100K_TILE_COUNTS = (10_407, 10_566, 11_512, 11_557, 8_896, 13_536, 8_763, 10_446, 14_317)
_7K_TILE_COUNTS = (1_338, 847, 339, 634, 1_035, 592, 741, 421, 1_233)
_2016_CLASSES = ("01_TUMOR", "02_STROMA", "03_COMPLEX", "04_LYMPHO", "05_DEBRIS", "06_MUCOSA", "07_ADIPOSE", "08_EMPTY")

CATALOG = {
    "kather2016": CatalogEntry(
        record=53169,
        archive="Kather_texture_2016_image_tiles_5000.zip",
        bytes=258_098_431,
        md5="0ddbebfc56344752028fda72602aaade",
        classes=dict.fromkeys(_2016_CLASSES, 625),
        mpp=0.495,
        cohort="2016",
        credit="Kather et al., Sci Rep 6:27988 (2016), Zenodo record 53169. CC BY 4.0.",
    ),
    "nct-crc-he-100k": _make_2018_entry(
        "NCT-CRC-HE-100K.zip", 11_690_284_003, "6fd702d11df6292bc054397ae038a464", "100k", _100K_TILE_COUNTS
    ),
    "nct-crc-he-100k-nonorm": _make_2018_entry(
        "NCT-CRC-HE-100K-NONORM.zip", 11_726_652_899, "035777cf327776a71a05c95da6d6325f", "100k", _100K_TILE_COUNTS
    ),
    "crc-val-he-7k": _make_2018_entry(
        "CRC-VAL-HE-7K.zip", 800_276_929, "2fd1651b4f94ebd818ebf90ad2b6ce06", "7k", _7K_TILE_COUNTS
    ),
}


def get_entry(name: str) -> CatalogEntry:
    """Return the catalog entry `name`, or raise `InputError`."""
    if name not in CATALOG:
        raise InputError(f"The catalog has no dataset '{name}'. Choose from {format_truncated_list(CATALOG)}.")
    return CATALOG[name]


def get_archive_path(name: str) -> Path:
    """Return the path to which the archive is downloaded, or at which an offline user puts it."""
    return get_home_directory() / "data" / get_entry(name).archive


def is_fetched(name: str) -> bool:
    """Return whether the dataset can be read without a download."""
    return get_archive_path(name).is_file() or (get_home_directory() / "data" / name).is_dir()


def fetch_dataset(name: str) -> Path:
    """Return the dataset's directory, after downloading and extracting it if necessary."""
    entry, archive = get_entry(name), get_archive_path(name)

    def download_and_extract(temporary_path: Path) -> None:
        if archive.exists():
            _verify_checksum(entry, archive)
        else:
            _download_archive(name)
        extract_zip(archive, temporary_path)

    return build_once(get_home_directory() / "data" / name, download_and_extract)


def _compute_md5(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def _verify_checksum(entry: CatalogEntry, archive: Path) -> None:
    if (md5 := _compute_md5(archive)) != entry.md5:
        raise InputError(
            f"{archive} is not the published archive: its MD5 checksum is {md5}, not {entry.md5}. "
            f"Remove it, or replace it with {entry.url}."
        )


def _download_archive(name: str) -> None:
    """Download the archive, continuing an earlier attempt. The caller must hold the dataset's lock."""
    from histotune.data.readers.download import download_file

    entry, archive = get_entry(name), get_archive_path(name)
    partial_path = archive.with_name(f"{archive.name}.part")
    partial_bytes = partial_path.stat().st_size if partial_path.exists() else 0
    check_free_space(archive, 2 * entry.bytes - partial_bytes, f"Downloading and extracting {name}")
    alternative = f"fetch {entry.url} ({format_bytes(entry.bytes)}) another way and put it at {archive}"
    try:
        with ProgressBar(f"Downloading {name} ({format_bytes(entry.bytes)})", entry.bytes, "B") as progress:
            download_file(entry.url, partial_path, entry.bytes, progress.set_completed)
    except OSError as error:  # The errors of requests are OSErrors too.
        response = getattr(error, "response", None)
        cause = error.strerror if response is None else f"the server answered {response.status_code}"
        raise InputError(
            f"Cannot download {name}: {cause or 'the connection failed'}. Run this again to resume, or {alternative}."
        ) from error
    if _compute_md5(partial_path) != entry.md5:
        partial_path.unlink()
        raise InputError(f"Cannot download {name}: its checksum is wrong. Run this again, or {alternative}.")
    partial_path.replace(archive)
