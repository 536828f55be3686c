"""A study's checks and output before Ray starts."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from histotune import Augment, InputError, Reading, Recipe, Settings, choice, integer, launch, loguniform, uniform
from histotune.cli import main
from histotune.cli.study import parse_settings
from histotune.study.definition import Study
from histotune.study.overrides import describe_overrides
from histotune.study.planner import plan_study

SMALL = ["--quick", "--no-pretrained", "--models", "test_efficientnet"]


@pytest.fixture(autouse=True)
def forbid_ray(monkeypatch):
    monkeypatch.setattr("histotune.execution.cluster.connect_to_cluster", lambda: pytest.fail("Ray was started."))
    monkeypatch.setattr(sys, "argv", ["histotune"])
    monkeypatch.setattr(sys, "path", sys.path.copy())


def run_command(*args):
    try:
        return main(["run", *map(str, args)])
    except SystemExit as error:
        return error.code


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data", "nowhere"], "nowhere"),
        (["--models", "efficientnet_b33"], "efficientnet_b3"),
        (["--models", "inception_v3", "--image-size", "32"], "cannot take tiles of 32 px"),
        (["--trails", "3"], "unrecognized arguments: --trails"),
        (["--trials", "0"], "--trials must be an integer from 1"),
        (["--epochs", "two"], "--epochs"),
        (["--searcher", "grid"], "--searcher"),
        (["--stages", "serch"], "Its stages are: backbones, search, final, ablations."),
        (["--stages", "final"], "needs the result of 'search'"),
        (["--stages", "search", "--models", "test_resnet,test_efficientnet"], "needs the result of 'backbones'"),
        (["--data", "demo", "--data", "kather2016"], "takes one --data"),
        (["--set", "weight_decay"], "--set takes NAME=VALUE"),
        (["--set", "decay=0.1"], "--set decay: Recipe has no such field. Valid names: model,"),
        (["--set", "lr=true"], "lr must be a number"),
        (["--set", "lr=inf"], "lr must be a number"),
        (["--set", "seed=1.5"], "seed must be an integer"),
        (["--set", "lr=1e-3", "--set", "lr=1e-4"], "--set lr is given twice"),
        (["--set", "lr=uniform(0,1)"], "pass --space 'lr=uniform(0,1)'"),
        (["--set", "reach=0.5"], "--set reach has no effect in this study: it requires the head pooled"),
        (["--set", "loss=focal"], "--set loss conflicts with the stage 'ablations'"),
        (["--set", "gamma=3"], "--set gamma conflicts with the stage 'ablations'"),
        (["--set", "epochs=3", "--epochs", "2"], "--set epochs=3 conflicts with --epochs"),
        (["--set", "model=resnet18"], "conflicts with --models"),
        (["--set", "pretrained=true"], "conflicts with --no-pretrained"),
        (["--set", "depth=1", "--tune-depth"], "--set depth conflicts with --tune-depth"),
        (["--set", "lambda_=1", "--space", "lambda=uniform(0,1)"], "--space lambda conflicts with --set lambda"),
        (["--space", "lr=1e-3"], "expected uniform(LOW,HIGH)"),
        (["--space", "lr=uniform(0,2**3)"], "--space lr=uniform(0,2**3): uniform() takes two numbers"),
        (["--space", "lr=loguniform(0,1)"], "requires low > 0"),
        (["--space", "batch_size=uniform(8,64)"], "batch_size must be an integer"),
        (["--space", "optimizer=choice(adam,lion)", "--trials", "1"], "not 'lion'"),
        (["--space", "decay=uniform(0,1)"], "no hyperparameter 'decay'"),
        (["--space", "image_size=choice(32,64)", "--image-size", "32"], "conflicts with --image-size"),
        (["--space", "seed=integer(1,9)"], "--repeats"),
        (["--parallel-trials", "4"], "--parallel-trials has no effect"),
    ],
)
def test_invalid_input_prints_one_line_and_writes_nothing(tmp_path, capsys, flags, message):
    assert run_command("hybrid_b3", *SMALL, "--out", tmp_path / "run", *flags) == 2
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1
    assert not (tmp_path / "run").exists()


def test_unknown_study_lists_shipped_studies(capsys):
    assert run_command("hybrid") == 2
    assert "crc_baytune, hybrid_b3" in capsys.readouterr().err


@pytest.mark.parametrize("out", ["", "notes.txt", "notes.txt/run"])
def test_unrelated_files_in_output_directory_are_preserved(tmp_path, out):
    (tmp_path / "notes.txt").write_text("mine")
    assert run_command("hybrid_b3", *SMALL, "--out", tmp_path / out) == 2
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_output_in_ray_job_working_directory_is_rejected(tmp_path, monkeypatch, capsys):
    copy = tmp_path / "runtime_resources/working_dir_files/_ray_pkg_1"
    copy.mkdir(parents=True)
    monkeypatch.chdir(copy)
    assert run_command("hybrid_b3", *SMALL, "--out", "run") == 2
    assert "absolute" in capsys.readouterr().err


def test_dry_run_sizes_protocol_without_download(private_home, capsys):
    assert run_command("hybrid_b3", "--dry-run", "--models", "test_efficientnet") == 0
    out = capsys.readouterr().out
    assert "nct-crc-he-100k: 100,000 tiles" in out and "crc-val-he-7k: 7,180 tiles" in out
    plan = {words[0]: words[2:4] for words in map(str.split, out.splitlines()) if "test_efficientnet" in words}
    assert plan == {"backbones": ["1", "30"], "search": ["20", "5"], "final": ["2", "40"], "ablations": ["10", "40"]}
    assert "pixel cache 16.1 GB" in out  # 107,180 tiles of 224 × 224 × 3 bytes
    assert not [path for path in private_home.rglob("*") if path.is_file()]


def test_single_model_search_needs_no_backbone_stage(capsys):
    assert run_command("hybrid_b3", *SMALL, "--dry-run", "--stages", "search", "--trials", "7") == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines() if "test_efficientnet" in line]
    assert [line[:3] for line in lines] == [["search", "test_efficientnet", "7"]]


def test_help_imports_no_heavy_library():
    code = "import sys, histotune.cli as c\ntry: c.main(['run', 'hybrid_b3', '--help'])\nfinally: print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "--final-epochs" in loaded and not {"torch", "ray", "numpy", "mlflow"} & set(loaded)


def test_trainer_imports_without_optional_libraries():
    absent = ["ray", "mlflow", "optuna", "pydantic", "requests", "scipy", "keras", "rich"]
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); import histotune.training.loop"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_shipped_studies_are_executable_and_at_most_50_lines():
    for path in (Path(__file__).parents[2] / "searches").glob("*.py"):
        lines = path.read_text("utf-8").splitlines()
        assert lines[0].startswith("#!") and path.stat().st_mode & 0o100 and len(lines) <= 50
        assert path.stem not in sys.stdlib_module_names


def empty_study(run, args):
    pass


def test_flags_override_only_given_reading_options():
    study, defaults = (
        Study.from_function(empty_study, "mcc", False),
        Settings(data="ours", reading=Reading(classes=("a",), group="p")),
    )
    assert parse_settings(study, ["--mpp", "1"], defaults, {}).reading == Reading(classes=("a",), group="p", mpp=("1",))
    assert parse_settings(study, ["--data", "theirs"], defaults, {}).reading == Reading(group="p")


def plan_command(name, *flags):
    function = runpy.run_path(str(Path(__file__).parents[2] / f"searches/{name}.py"))["study"]
    study = Study.from_function(function, "mcc", False)
    return plan_study(study, parse_settings(study, flags, Settings(models="resnet18"), {}), [["data"]])


def test_set_reaches_every_recipe_and_overrides_the_quick_preset():
    values = ["weight_decay=1e-2", "augment.flips=none", "dropout=None", "balanced_sampling=true", "optimizer=adamw"]
    values += ["epochs=7", "image_size=48", "seed=3", "model=resnet34"]
    plan = plan_command("hybrid_b3", "--quick", *(part for value in values for part in ("--set", value)))
    assert {
        (r.weight_decay, r.augment.flips, r.dropout, r.balanced_sampling, r.optimizer, r.epochs, r.image_size, r.seed)
        for r in plan.get_known_recipes()
    } == {(0.01, "none", None, True, "adamw", 7, 48, 3)}
    assert {recipe.model for recipe in plan.get_known_recipes()} == {"resnet34"}


def test_space_adds_and_replaces_axes_and_set_removes_them():
    axes = ["lr=loguniform(1e-5, 1e-2)", "batch_size=integer(8,32)", "stain_normalization=choice(none,'macenko')"]
    flags = [part for axis in axes for part in ("--space", axis)]
    search, baseline = plan_command("tune_classifier", *flags, "--set", "dropout=0.1", "--set", "augment.stain=0").tasks
    assert search.space.pop("weight_decay") and search.space == {
        "lr": loguniform(1e-5, 1e-2),
        "batch_size": integer(8, 32),
        "stain_normalization": choice("none", "macenko"),
    }
    assert search.recipe.dropout == 0.1 and list(baseline.recipes.values()) == [search.recipe]


def test_baseline_shows_its_values_of_the_searched_fields():
    baseline = plan_command("tune_classifier", "--space", "label_smoothing=uniform(0,0.2)").candidates[-1]
    assert baseline.get_hyperparameters().items() >= {"augment.stain": 0.15, "label_smoothing": 0}.items()


def test_description_of_overrides_has_no_path():
    settings = Settings(set={"prior": "/lab/smith/prior.pt", "lr": 0.1}, space={"model": choice("local-dir:smith/a")})
    assert describe_overrides("mine", settings).endswith(": --set prior=<path>, --set lr=0.1, --space model=<path>.")


def test_space_replaces_an_axis_under_its_other_spelling():
    study = Study.from_function(
        lambda run, args: run.search("search", Recipe(loss="hybrid"), {"lambda_": [0, 1]}, trials=2), "mcc", False
    )
    (search,) = plan_study(study, Settings(space={"lambda": uniform(0, 1)}), [["data"]]).tasks
    assert search.space == {"lambda_": uniform(0, 1)}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--space", "gamma=uniform(1,3)"], "--space gamma has no effect in this study: it requires the loss focal"),
        (["--set", "augment.fill=nearest"], "requires augment.rotate"),
        (
            ["--space", "loss=choice(dice,ce)", "--space", "label_smoothing=uniform(0,0.2)", "--trials", "2"],
            "has no effect with loss='dice'",
        ),
    ],
)
def test_ineffective_override_is_rejected(flags, message):
    with pytest.raises(InputError, match=message):
        plan_command("tune_classifier", *flags)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"space": {"lr": uniform(0, 1)}}, "the study has no search"), ({"set": {"lr": 0.1}}, "the stage 'grid'")],
)
def test_override_of_a_grid_is_rejected(settings, message):
    study = Study.from_function(lambda run, args: run.grid("grid", Recipe(), lr=[1e-3, 1e-4]), "mcc", False)
    with pytest.raises(InputError, match=message):
        plan_study(study, Settings(**settings), [["data"]])


def test_dry_run_reflects_set_and_space(capsys):
    flags = ["--set", "epochs=7", "--space", "lr=choice(1e-3)", "--space", "batch_size=choice(8,16,32)"]
    assert run_command("crc_baytune", *SMALL, "--dry-run", *flags) == 0
    out = capsys.readouterr().out
    assert "differs from the default protocol of crc_baytune: --set epochs=7, --space lr=choice(0.001)," in out
    assert ["search", "test_efficientnet", "3", "7"] in [line.split()[:4] for line in out.splitlines()]


def test_crc_baytune_is_sequential_unless_the_flag_is_given():
    assert plan_command("crc_baytune").tasks[0].parallel_trials == 1
    assert plan_command("crc_baytune", "--parallel-trials", "4").tasks[0].parallel_trials == 4


def test_tune_depth_gives_baseline_and_hybrid_equal_depth():
    function = runpy.run_path(str(Path(__file__).parents[2] / "searches/hybrid_b3.py"))["study"]
    plan = plan_study(
        Study.from_function(function, "mcc", False), Settings(models="resnet18", tune_depth=True), [["data"]]
    )
    assert {candidate.recipe.depth for candidate in plan.candidates if candidate.stage in ("final", "ablations")} == {2}


@pytest.mark.parametrize(
    ("function", "metric", "message"),
    [
        (empty_study, "mcc", "trains nothing"),
        (empty_study, "f1", "The metric must be"),
        (lambda run, args: run.search("search", Recipe(), {}, trials=1, searcher="bayes"), "mcc", "searcher must be"),
        (
            lambda run, args: run.search("search", Recipe(), {"augment": choice(Augment())}, trials=1),
            "mcc",
            "accepts numbers",
        ),
        (lambda run, args: run.search("search", Recipe(), {"lambda": uniform(0, 2)}, trials=2), "mcc", "from 0 to 1"),
        (lambda run, args: run.train("final", a=Recipe(seed=1)), "mcc", "--repeats"),
    ],
)
def test_invalid_custom_study_is_rejected_before_writing(tmp_path, function, metric, message):
    with pytest.raises(InputError, match=message):
        launch(function, Settings(data="demo", out=str(tmp_path / "run")), metric=metric)
    assert not list(tmp_path.iterdir())


def test_output_directory_inside_data_is_rejected(tmp_path, capsys):
    assert run_command("hybrid_b3", *SMALL, "--data", tmp_path, "--out", tmp_path / "run") == 2
    assert "would be read as tiles" in capsys.readouterr().err
