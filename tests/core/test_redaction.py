import pytest

from histotune.core.redaction import redact_model_description, redact_paths


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Cannot read /data/St. Mary/John O'Hara 1.png: Permission denied", "Cannot read <path>: Permission denied"),
        ("[Errno 2] No such file: '/a b/c d'. Fix that.", "[Errno 2] No such file: '<path>'. Fix that."),
        ("Cannot write s3://key:secret@bucket/run/x (timeout).", "Cannot write <path> (timeout)."),
        ("tumour/P17/3.tif is damaged. Replace it.", "<path>. Replace it."),
        ("P17_3.TIF is damaged.", "<path> is damaged."),
        ("Failed in ~/tiles\nand in C:\\tiles\\a.", "Failed in <path>\nand in <path>."),
    ],
)
def test_paths_are_removed_from_messages(message, expected):
    assert redact_paths(message) == expected


@pytest.mark.parametrize("message", ["I/O error in epoch 3/10.", "hf-hub:owner/uni on ours failed: loss is nan."])
def test_message_without_paths_is_unchanged(message):
    assert redact_paths(message) == message


def test_model_description_loses_only_the_paths_of_recipes():
    recipe = {"model": "local-dir:/home/ann/uni/", "loss_options": [["table", "/data/weights.csv"]], "lr": 0.1}
    expected = {"model": "local-dir:uni", "loss_options": [["table", "<path>"]], "lr": 0.1}
    other = {"classes": ["fat/stroma"], "recipe": {"model": "hf-hub:owner/uni"}}
    assert redact_model_description(other | {"members": [{"recipe": recipe}]}) == other | {
        "members": [{"recipe": expected}]
    }
