import os
from pathlib import Path
from unittest.mock import patch

from histotune.execution.worker_environment import WorkerEnvironment

CHECKSUM_SETTINGS = dict.fromkeys(
    ("AWS_REQUEST_CHECKSUM_CALCULATION", "AWS_RESPONSE_CHECKSUM_VALIDATION"), "when_required"
)


def test_ca_bundle_and_checksum_settings_reach_a_node_without_the_driver_s_files(tmp_path):
    driver_bundle, node_bundle = tmp_path / "driver.pem", tmp_path / "node.pem"
    driver_bundle.write_text("certificate")
    with patch.dict(os.environ, CHECKSUM_SETTINGS, AWS_CA_BUNDLE=str(driver_bundle)):
        environment = WorkerEnvironment.from_environment("s3://lab/run", [])
    driver_bundle.unlink()
    with patch.dict(os.environ):
        os.environ.pop("AWS_CA_BUNDLE", None)
        environment.apply_variables()
        assert Path(os.environ["AWS_CA_BUNDLE"]).read_text() == "certificate"
        assert CHECKSUM_SETTINGS.items() <= os.environ.items()
    node_bundle.touch()
    with patch.dict(os.environ, AWS_CA_BUNDLE=str(node_bundle)):
        environment.apply_variables()
        assert os.environ["AWS_CA_BUNDLE"] == str(node_bundle)
