"""The identity of a patient, a slide and a class. Every reader compares names through this module."""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from functools import lru_cache

_NUMBER = re.compile(r"[+-]?\d+(?:\.\d*)?(?:e\+\d{1,2})?")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?:,\d{3})+")
_ZERO_FRACTION = re.compile(r"(?<=\d),0{1,2}$")
_BOOLEAN_NUMBERS = {"false": "0", "true": "1"}
_ZERO_SUFFIX = re.compile(r"(?<=\d)\.0+$")
# A dot is a separator in `S19.101` and `B 19.101`, and a decimal point in `dose 0.05`.
_SEPARATING_DOT = re.compile(r"(?<=[a-z])(\d+)\.(?=\d)|(?<!\d)([1-9]\d*)\.(?=\d{3})")
# A minus sign is a token where it does not join two words: `CD8-` and `-1` differ from `CD8` and `1`.
_TOKEN = re.compile(r"\d+(?:\.\d+)?|(?<![\w ])-(?=\d)|-(?! *\w)|[^\s_.,;:/\\#'\"-]")
_DASHES = str.maketrans(dict.fromkeys("‐‑‒–—−", "-"))

_MISSING_VALUE = re.compile(r"|\?+|#?n/a|#na|-?nan|null|<na>|\\n|#(?:ref|value|null|num|div/0|spill)!|#name\?")
_MISSING_IDENTIFIER = re.compile(r"[-.]+|none|unknown|missing|n\.a\.?|\[?not (?:available|applicable|reported)\]?")
_PLAIN_NUMBER = re.compile(r"-?(?:0|[1-9]\d*)(?:\.\d+)?")
_MIN_ACCESSION_DIGITS = 5

_BARCODE = re.compile(
    r"""(
        TCGA[-_.\ ][A-Z0-9]{2}[-_.\ ][A-Z0-9]{4}
      | C3[LN][-_.]\d{5}  # CPTAC-3
      | (?<![A-Z0-9])\d{2}(?:BR|CO|OV)\d{3}  # CPTAC-2
      | GTEX[-_.](?!TILES?\b|SLIDE\b|PATCH\b)[A-Z0-9]{4,5}(?=[-_.]\d{4}|/|$)
    )(?![A-Z0-9])""",
    re.VERBOSE,
)


def clean_name(text: str) -> str:
    """Return `text` as it is displayed: in NFC, without invisible characters and surrounding whitespace."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", "".join(char for char in text if unicodedata.category(char) != "Cf"))
    return text.strip()


def split_words(name: str) -> list[str]:
    """Return the lower-case words of a column or directory name, such as `case`, `id` for `CaseID`."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def _fold_text(text: str) -> str:
    return unicodedata.normalize("NFKC", clean_name(text)).casefold().translate(_DASHES)


def normalize_number(text: str) -> str | None:
    """Return one spelling for `1`, `001`, `1.0`, `1.00E+00` and `True`, or None if `text` is not a number."""
    text = _fold_text(text)
    text = _BOOLEAN_NUMBERS.get(text, text)
    text = text.replace(",", "") if _THOUSANDS.fullmatch(text) else _ZERO_FRACTION.sub("", text)
    if not _NUMBER.fullmatch(text):
        return None
    value = Decimal(text)
    # `1.1` and `1.10` may be the first and tenth slide of one case, so a fraction keeps its digits.
    return format(value.to_integral_value() if value == value.to_integral_value() else value, "f")


@lru_cache(maxsize=1 << 16)
def normalize_identifier(text: str) -> str:
    """Return a key that is equal for all spellings of one patient, slide or class.

    Case, Unicode form, invisible characters, separators, leading zeros and number formats are ignored, so `P01`,
    `p-1`, `P 001` and `P1.0` are equal. Signs and the boundaries between numbers are kept, so `CD8+` differs from
    `CD8-`, and `1-11` from `11-1`.
    """
    if (number := normalize_number(text)) is not None:
        return number
    tokens = _TOKEN.findall(_SEPARATING_DOT.sub(r"\1\2 ", _ZERO_SUFFIX.sub("", _fold_text(text))))
    key = "".join(f" {token.lstrip('0') or '0'} " if token[0].isdigit() else token for token in tokens)
    return " ".join(key.split()) or _fold_text(text)


def find_missing_values(values: Iterable[str], *, are_identifiers: bool = False) -> set[str]:
    """Return the distinct `values` of one column that mark a missing value, such as `#N/A`, `nan` or an empty cell.

    `NA`, `None`, `unknown` and `-` are also names of classes. `NA` is therefore missing only in a column of numbers,
    and the others only if the values `are_identifiers` of patients or slides.
    """
    folded = {value: _fold_text(value) for value in set(values)}
    missing = {
        value
        for value, text in folded.items()
        if _MISSING_VALUE.fullmatch(text) or (are_identifiers and _MISSING_IDENTIFIER.fullmatch(text))
    }
    others = [text for value, text in folded.items() if value not in missing and text != "na"]
    if len(others) > 1 and all(map(_PLAIN_NUMBER.fullmatch, others)):
        missing.update(value for value, text in folded.items() if text == "na")
    return missing


def _split_tokens(text: str) -> tuple[str, ...]:
    return tuple(token.lstrip("0") or "0" for token in re.findall(r"\d+|[^\W\d_]+", _fold_text(text)))


def _get_accession_key(name: str) -> tuple[str, ...]:
    """Return the tokens of `name` up to its last long number, or none if they have too few digits to be unique."""
    tokens = _split_tokens(name)
    end = max((index for index, token in enumerate(tokens, 1) if token.isdecimal() and len(token) >= 3), default=0)
    return tokens[:end] if sum(map(len, filter(str.isdecimal, tokens[:end]))) >= _MIN_ACCESSION_DIGITS else ()


def find_accessions(names: Iterable[str], other_names: Iterable[str], paths: Iterable[str]) -> list[str]:
    """Return the `names` whose accession number, such as `S19-10011` of `S19-10011-A1`, is in `other_names` or `paths`.

    Short names are never returned, because two laboratories may both have a `P12`. A name without letters is not
    searched in `paths`, where it may be a coordinate.
    """
    keys = {name: key for name in names if (key := _get_accession_key(name))}
    matches = set(map(_get_accession_key, other_names))
    lettered = {key for key in keys.values() if not all(map(str.isdecimal, key))}
    lengths, last_tokens = set(map(len, lettered)), {key[-1] for key in lettered}
    for tokens in map(_split_tokens, paths if lettered else ()):
        ends = [index for index, token in enumerate(tokens, 1) if token in last_tokens]
        matches |= lettered.intersection(tokens[max(end - length, 0) : end] for end in ends for length in lengths)
    return sorted(name for name, key in keys.items() if key in matches)


def find_patient_barcode(text: str) -> str:
    """Return the patient part of the last TCGA, CPTAC or GTEx barcode in `text`, or an empty string."""
    matches = _BARCODE.findall((text if text.isascii() else _fold_text(text)).upper())
    return re.sub(r"[_. ]", "-", matches[-1]) if matches else ""
