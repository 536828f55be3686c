"""Each command in the manifests is parsed by the program that will run it."""

import argparse
import contextlib
import http.server
import runpy
import shlex
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from histotune import cli
from histotune.cli.run import find_shipped_studies
from histotune.cli.study import parse_settings
from histotune.data.readers.catalog import CATALOG
from histotune.stats.table import MIN_DATASETS
from histotune.storage.run_directory import RunDirectory
from histotune.study.definition import Study
from histotune.tracking import background_sync
from histotune.training import throughput
from support.run_builder import RunBuilder


@pytest.fixture
def parse_command(monkeypatch):
    """Return a function that runs a `histotune run` command up to the study's parser, and returns its arguments."""

    class ParsedError(Exception):
        pass

    def stop_after_parsing(parse_method):
        def parse_and_stop(parser, *args):
            flags = parse_method(parser, *args)
            if parser.prog == "histotune":
                return flags
            raise ParsedError(flags)

        return parse_and_stop

    for method in ("parse_args", "parse_intermixed_args"):
        monkeypatch.setattr(
            argparse.ArgumentParser, method, stop_after_parsing(getattr(argparse.ArgumentParser, method))
        )
    monkeypatch.setattr(sys, "argv", sys.argv)

    def parse_command(command):
        name, *arguments = shlex.split(command)
        assert name == "histotune"
        with pytest.raises(ParsedError) as parsed:
            cli.main(arguments)
        return parsed.value.args[0]

    return parse_command


@pytest.fixture
def entrypoints(base_manifests):
    return [job["entrypoint"] for job in base_manifests.find_by_key("entrypoint")]


def test_every_study_has_job_that_writes_to_runs_volume(base_manifests, entrypoints, parse_command):
    assert {shlex.split(command)[2] for command in entrypoints} == find_shipped_studies().keys()
    output_directories = {Path(parse_command(command).out) for command in entrypoints}
    (runs_directory,) = {
        Path(mount["mountPath"]) for mount in base_manifests.find_by_key("mountPath") if mount["name"] == "runs"
    }
    assert {directory.parent for directory in output_directories} == {runs_directory}
    assert len(output_directories) == len(entrypoints)


def test_aggregate_job_has_enough_independent_datasets(entrypoints, parse_command, monkeypatch):
    (aggregate_command,) = (command for command in entrypoints if "aggregate_stats" in command)
    commands = {str(parse_command(command).out): command for command in entrypoints}
    source_commands = [commands[run] for run in parse_command(aggregate_command).runs]
    assert {shlex.split(command)[2] for command in source_commands} == {"crc_baytune"}
    monkeypatch.undo()  # Lets the parser return.
    study_file = runpy.run_path(str(find_shipped_studies()["crc_baytune"]))
    study, paper = Study.from_function(study_file["study"], "accuracy", True), study_file["PAPER"]
    all_settings = [parse_settings(study, shlex.split(command)[3:], paper, {}) for command in source_commands]
    assert {settings.reading.classes for settings in all_settings} == {paper.reading.classes}
    datasets = [name for settings in all_settings for name in settings.data]
    assert len({CATALOG[name].cohort for name in datasets}) == len(datasets) >= MIN_DATASETS


def run_job_command(command, runs_directory, *flags):
    """Run an entrypoint in this process, with the runs volume at `runs_directory`, and return its exit status."""
    try:
        return cli.main([*shlex.split(command.replace("/histotune/runs", str(runs_directory)))[1:], *flags])
    except SystemExit as exit_request:
        return exit_request.code


@pytest.mark.slow
def test_every_training_job_finishes_a_dry_run(entrypoints, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", sys.argv)
    # Timing a dozen full-size networks would take minutes. Every network is still built and its FLOPs are counted.
    monkeypatch.setattr(throughput, "measure_throughput", lambda *_: throughput.SecondsPerTile(*[1e-3] * 4))
    for command in (command for command in entrypoints if "aggregate_stats" not in command):
        assert not run_job_command(command, tmp_path, "--dry-run"), capsys.readouterr().err
        assert capsys.readouterr().out.endswith("Nothing was trained.\n")


@pytest.mark.slow
def test_aggregate_job_compares_the_runs_of_the_other_jobs(entrypoints, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", sys.argv)
    monkeypatch.setattr(background_sync, "sync_in_background", lambda *_: contextlib.nullcontext())
    for job, datasets in {"crc-baytune": ("7k", "2016"), "crc-baytune-100k": ("100k",)}.items():
        RunBuilder(tmp_path / job).add_results({dataset: {"DenseNet201": 5, "MobileNet": 20} for dataset in datasets})
    (command,) = (command for command in entrypoints if "aggregate_stats" in command)
    assert not run_job_command(command, tmp_path), capsys.readouterr().err
    assert len(RunDirectory(tmp_path / "aggregate-stats").read_summary().datasets) == MIN_DATASETS


def test_unknown_flag_is_rejected(parse_command):
    with pytest.raises(SystemExit, match="2"):
        parse_command("histotune run hybrid_b3 --output /histotune/runs/a")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Ray's command line imports all of Ray.
def test_ray_accepts_start_parameters(base_manifests):
    import ray
    from ray.scripts.scripts import start

    ray_version = base_manifests.get_object("RayCluster", "histotune")["spec"]["rayVersion"]
    assert ray_version.split(".")[:2] == ray.__version__.split(".")[:2]
    for group in base_manifests.find_by_key("rayStartParams"):
        flags = [f"--{name}={value}" for name, value in group["rayStartParams"].items()]
        memory = group["template"]["spec"]["containers"][0]["resources"]["limits"]["memory"]
        object_store_bytes = start.make_context("start", flags).params["object_store_memory"]
        assert object_store_bytes <= int(memory.removesuffix("Gi")) * 2**30 / 4


@pytest.mark.parametrize("probe", ["readinessProbe", "livenessProbe"])
def test_submitter_probe_succeeds_only_when_head_has_the_job(base_manifests, probe):
    class HeadHandler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            has_job = (self.path, self.headers["Authorization"]) == ("/api/jobs/submitted", "Bearer t0ken")
            self.send_response(200 if has_job else 404)
            self.end_headers()

    (submitter,) = (container for container in base_manifests.list_containers() if container["name"] == "submitter")
    name, *arguments = submitter[probe]["exec"]["command"]
    assert name == "python"

    def run_probe(job_id):
        environment = {"RAY_DASHBOARD_ADDRESS": f"127.0.0.1:{head.server_port}", "RAY_AUTH_TOKEN": "t0ken"}
        environment["RAY_JOB_SUBMISSION_ID"] = job_id
        return subprocess.run([sys.executable, *arguments], env=environment, timeout=30, check=False).returncode

    with http.server.HTTPServer(("127.0.0.1", 0), HeadHandler) as head:
        threading.Thread(target=head.serve_forever, args=(0.01,), daemon=True).start()
        assert (run_probe("submitted"), run_probe("unknown")) == (0, 1)
        head.shutdown()
    assert run_probe("submitted") == 1
