"""Both studies, then aggregate_stats, through `ray job submit` on three Ray nodes on loopback, while a node is killed.

MLflow runs on PostgreSQL, and the tiles and run directories are on an S3 server. The nodes share no files.

    micromamba create -y -p DIR -c conda-forge postgresql seaweedfs
    pip install -e '.[s3,postgres]'
    PYTHONPATH=tests python -m benchmarks.three_nodes --programs DIR/bin
"""

import argparse
import contextlib
import io
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from support.loopback import BIN_DIRECTORY, LoopbackCluster, find_free_port, is_port_open, kill_process_tree
from support.waiting import wait_until

CHECKOUT = Path(__file__).parents[2]
SMALL_FLAGS = [
    "--no-pretrained",
    "--image-size=32",
    "--models=test_efficientnet,test_resnet",
    "--trials=3",
    "--epochs=2",
]


def start_s3(cluster, programs):
    """Start SeaweedFS, and return the variables that clients need."""
    key, secret, port = secrets.token_hex(8), secrets.token_hex(16), find_free_port()
    user = {"name": "histotune", "credentials": [{"accessKey": key, "secretKey": secret}], "actions": ["Admin"]}
    (cluster.directory / "s3").mkdir()
    (cluster.directory / "s3.json").write_text(json.dumps({"identities": [user]}))
    flags = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-dir=s3", "-s3", "-s3.config=s3.json"]
    flags += [f"-s3.port={port}", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=64", "-volume.max=40"]
    flags += [f"-{part}.port={find_free_port()}" for part in ("master", "volume", "filer")]
    flags += [f"-{part}.port.grpc={find_free_port()}" for part in ("master", "volume", "filer", "s3")]
    flags += [f"-{part}.localSocket={cluster.directory}/{part}.sock" for part in ("filer", "s3")]
    cluster.start_process("s3", [programs / "weed", "server", *flags])
    wait_until(lambda: is_port_open(port), "the S3 server")
    return {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}", "AWS_ACCESS_KEY_ID": key, "AWS_SECRET_ACCESS_KEY": secret}


def start_mlflow(cluster, programs):
    """Start MLflow on PostgreSQL, and return its port and its database URI."""
    database, port, password = find_free_port(), find_free_port(), secrets.token_hex(16)
    directory, as_owner = cluster.directory / "postgres", []
    directory.mkdir()
    (directory / "password").write_text(password)
    if os.getuid() == 0:  # PostgreSQL refuses root.
        cluster.directory.chmod(0o711)
        shutil.chown(directory, "nobody")
        as_owner = ["setpriv", "--reuid=nobody", "--regid=65534", "--clear-groups"]
    initdb = [programs / "initdb", "-D", "data", "-U", "mlflow", "--pwfile=password", "-A", "scram-sha-256", "-N"]
    assert cluster.start_process("initdb", [*as_owner, *initdb], cwd=directory).wait(120) == 0
    server = [programs / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", database, "-k", ""]
    postgres = cluster.start_process("postgres", [*as_owner, *server], cwd=directory)
    cluster.callback(lambda: (postgres.send_signal(3), postgres.wait(30)))  # A kill would leave its shared memory.
    wait_until(lambda: is_port_open(database), "PostgreSQL")
    store = f"postgresql+psycopg2://mlflow:{password}@127.0.0.1:{database}/postgres"
    flags = [
        "--host=127.0.0.1",
        f"--port={port}",
        "--workers=1",
        f"--artifacts-destination={cluster.directory}/artifacts",
    ]
    quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    cluster.start_process(
        "mlflow", [BIN_DIRECTORY / "mlflow", "server", *flags], MLFLOW_BACKEND_STORE_URI=store, **quiet
    )
    return port, store


def upload_tiles(bucket, name, seed):
    generator = np.random.default_rng(seed)
    for number in range(60):
        pixels = generator.integers(0, 160, (32, 32, 3), np.uint8)
        pixels[..., number % 3] += 40
        Image.fromarray(pixels).save(content := io.BytesIO(), "PNG")
        bucket.write_file(f"{name}/{('red', 'green', 'blue')[number % 3]}/{number}.png", content.getvalue())


def submit_study(cluster, study, *flags, while_running=lambda job: None):
    command = [BIN_DIRECTORY / "ray", "job", "submit", f"--address={cluster.dashboard_url}", "--working-dir=."]
    command += ["--runtime-env=searches/runtime-env.yaml", "--", f"searches/{study}.py", *flags]
    start, job = time.monotonic(), cluster.start_process(study, command, cwd=CHECKOUT)
    try:
        while_running(job)
        status = job.wait(900)
    finally:
        log = (cluster.directory / f"{study}.log").read_text()
        print(log, flush=True)
    assert status == 0, f"{study} failed"
    print(f"== {study} took {time.monotonic() - start:.0f} s.", flush=True)
    return log


def kill_training_node(cluster, run, job):
    """Kill the node of the last training, which must continue from its checkpoint on the other node."""

    def is_training(name):
        with contextlib.suppress(psutil.Error):
            children = psutil.Process(cluster.nodes[name].pid).children(recursive=True)
            return any(process.cmdline()[:1] == ["ray::Trainable.train"] for process in children)

    def read_last_training(status):
        assert job.poll() is None, "The study has ended."
        time.sleep(0.2)
        records = [run.read_trial_record(row.trial) for row in run.read_trial_rows() if row.name == "hybrid"]
        return next((record for record in records if record and record.status == status), None)

    before = wait_until(lambda: read_last_training("running"), "the last training", 600)
    node_name = wait_until(lambda: next(filter(is_training, "ab"), None), "its node", 5)
    kill_process_tree(cluster.nodes[node_name])
    print(f"== Killed the node {node_name}, after epoch {len(before.epochs)} or later.", flush=True)
    after = wait_until(lambda: read_last_training("finished"), "the training to finish", 600)
    assert after.epochs[: len(before.epochs)] == before.epochs


def check_mirror(store, runs):
    import sqlalchemy

    with sqlalchemy.create_engine(store).connect() as database:
        statuses = database.execute(sqlalchemy.text("select status from runs where lifecycle_stage = 'active'")).all()
    trials = sum(len(run.read_trial_rows()) for run in runs)
    print(f"== PostgreSQL holds {len(statuses)} MLflow runs for {trials} trials.")
    assert len(statuses) > trials
    assert set(statuses) == {("FINISHED",)}, statuses


def check_loopback():
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            addresses = {item.laddr.ip for item in process.net_connections() if item.status == psutil.CONN_LISTEN}
            assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}, f"{process.cmdline()} listens on {addresses}."


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--programs", type=Path, help="the directory of weed, initdb and postgres, if not on the PATH")
    programs = parser.parse_args().programs or Path(shutil.which("weed") or sys.exit("Give --programs.")).parent
    from histotune.storage.files import Directory, open_file_system
    from histotune.storage.run_directory import RunDirectory

    with LoopbackCluster(dashboard=True) as cluster:
        mlflow, store = start_mlflow(cluster, programs.absolute())
        credentials = start_s3(cluster, programs.absolute())
        # Only the head is told how to reach the store.
        cluster.start_head(**credentials, MLFLOW_TRACKING_URI=f"http://127.0.0.1:{mlflow}")
        for name in "ab":
            cluster.start_worker(name, cpus=1)
            cluster.wait_for_nodes(name)
        os.environ.update(credentials)
        open_file_system("s3://lab")[0].mkdir("lab")
        for seed, name in enumerate(("first", "second")):
            upload_tiles(Directory("s3://lab"), name, seed)
        wait_until(lambda: is_port_open(mlflow), "MLflow")
        hybrid, baytune = RunDirectory("s3://lab/runs/hybrid"), RunDirectory("s3://lab/runs/baytune")

        data = ["--data=s3://lab/first", "--data=s3://lab/second"]
        submit_study(cluster, "crc_baytune", *SMALL_FLAGS, *data, f"--out={baytune.location}")
        flags = [data[0], "--final-epochs=40", "--stages=backbones,search,final", f"--out={hybrid.location}"]
        log = submit_study(
            cluster,
            "hybrid_b3",
            *SMALL_FLAGS,
            *flags,
            while_running=lambda job: kill_training_node(cluster, hybrid, job),
        )
        assert "Retrying final: hybrid" in log
        submit_study(cluster, "aggregate_stats", baytune.location, "--out=s3://lab/stats")

        for run in (hybrid, baytune):
            assert run.read_summary().status == "finished"
            assert {row.status for row in run.read_trial_rows()} == {"finished"}
            assert run.read_file("report.html")
        assert Directory("s3://lab/stats").read_file("report.html")
        check_mirror(store, (hybrid, baytune))
        check_loopback()
        assert all(list(cluster.get_cache_directory(name).glob("pixels/*.u8")) for name in "ab")
        command = ["grep", "-rlF", "-D", "skip", "--exclude=s3*", "--exclude-dir=s3", "-f", "-", cluster.directory]
        leaks = subprocess.run(
            command, input=credentials["AWS_SECRET_ACCESS_KEY"], text=True, capture_output=True
        ).stdout
        assert not leaks, f"The secret key is in {leaks}"
    print("== All three jobs finished, and the secret key is in no log.")


if __name__ == "__main__":
    main()
