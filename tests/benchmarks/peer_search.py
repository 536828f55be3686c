"""A search written with Ray Tune alone. searches.py runs it as `python -m benchmarks.peer_search CONFIG.json`.

The configuration has the keys `recipes`, `tile_directory`, `metric`, `expert`, `compile` and `prune`. The last
result of each trial is written to `trials.json` in the same directory.
"""

import json
import os
import secrets
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.peer_training import MALLOC_ENVIRONMENT, train

RESULT_KEYS = ("model", "score", "epoch_count", "finished", "end_time")


def configure_private_ray(home_directory):
    """Configure Ray as histotune does: loopback only, token authentication, no usage statistics or metadata queries."""
    os.environ.setdefault("HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "huggingface")))
    (home_directory / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(HOME=str(home_directory), RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32), HF_HUB_OFFLINE="1")


def run_trial(trial_config, search_config, worker_count):
    """Train the recipe at `trial_config["index"]`, and report each epoch to Tune."""
    from ray import tune

    recipe, expert = search_config["recipes"][trial_config["index"]], search_config["expert"]
    epochs = train(recipe, search_config["tile_directory"], expert, worker_count, search_config["compile"])
    for epoch_count, (model, best_scores, is_best, is_last) in enumerate(epochs, 1):
        score = best_scores[search_config["metric"]]
        result = {"model": recipe["model"], "score": score, "epoch_count": epoch_count, "finished": is_last}
        if is_best:
            weights = model.state_dict()
            if expert:  # The expert keeps the trainable weights in memory, and saves them once per trial.
                frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
                weights = {name: value.clone() for name, value in weights.items() if name not in frozen}
        if is_last if expert else is_best:
            with tempfile.TemporaryDirectory() as directory:
                torch.save(weights, Path(directory, "best.pt"))
                tune.report(result | {"end_time": time.time()}, checkpoint=tune.Checkpoint.from_directory(directory))
        else:
            tune.report(result | {"end_time": time.time()})


def main():
    """Run the search that the configuration file describes."""
    config_path = Path(sys.argv[1]).absolute()
    config, home_directory = json.loads(config_path.read_text()), config_path.parent
    expert, recipes = config["expert"], config["recipes"]
    configure_private_ray(home_directory)
    if expert:
        os.environ.update(MALLOC_ENVIRONMENT, TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1")
    import ray
    from ray import tune

    ray.init("local", include_dashboard=False)
    resources, worker_count = {"cpu": 1}, 0
    if gpu_count := ray.cluster_resources().get("GPU"):
        cpus_per_gpu = int(ray.cluster_resources()["CPU"] // gpu_count)
        trials_per_gpu = max(1, min(4, cpus_per_gpu // 4)) if expert else 1  # Each needs DataLoader workers.
        resources = {"cpu": cpus_per_gpu // trials_per_gpu, "gpu": 1 / trials_per_gpu}
        worker_count = resources["cpu"] - 1
    asha = tune.schedulers.ASHAScheduler(
        time_attr="epoch_count", max_t=recipes[0]["epochs"], grace_period=1, reduction_factor=4
    )
    results = tune.Tuner(
        tune.with_resources(
            tune.with_parameters(run_trial, search_config=config, worker_count=worker_count), resources
        ),
        param_space={"index": tune.grid_search(list(range(len(recipes))))},
        tune_config=tune.TuneConfig(
            metric="score", mode="max", reuse_actors=expert, scheduler=asha if config["prune"] else None
        ),
        run_config=tune.RunConfig(
            storage_path=str(home_directory / "results"),
            checkpoint_config=tune.CheckpointConfig(num_to_keep=1),
            verbose=0,
        ),
    ).fit()
    if results.errors:
        sys.exit(f"{len(results.errors)} trials failed. First error: {results.errors[0]}")
    trials = [{key: result.metrics[key] for key in RESULT_KEYS} for result in results]
    (home_directory / "trials.json").write_text(json.dumps(trials))


if __name__ == "__main__":
    main()
