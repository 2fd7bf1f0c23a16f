import re

import pytest

from nnjax.config import RECIPES, load_recipe


@pytest.mark.parametrize("name", [path.stem for path in sorted(RECIPES.glob("*.yaml")) if "finetune" not in path.stem])
def test_the_stored_form_of_a_recipe_reads_back_the_same(tmp_path, name):
    recipe = load_recipe(name)
    (tmp_path / "copy.yaml").write_text(recipe.to_yaml(recipe.model_config(7)))
    copy = load_recipe(str(tmp_path / "copy.yaml"))
    assert copy.model_config() == recipe.model_config(7)
    assert (copy.data, copy.optimizer, copy.train) == (recipe.data, recipe.optimizer, recipe.train)


def test_the_default_folder_is_the_same_for_commands_that_resume_each_other():
    digests = [
        load_recipe("demo", [change]).digest
        for change in ("train.accumulate=2", "train.seed=0", "train.seed=1", "data.path=a")
    ]
    assert (digests[0], len(set(digests))) == (digests[1], 3)


def test_the_default_folder_of_a_stored_run_keeps_its_name():
    assert [load_recipe(name).digest[:8] for name in ("demo", "mnist-vit")] == ["16078ba1", "f8e3a288"]
    assert load_recipe("demo", ["model.remat=true"]).digest[:8] == "16078ba1"
    assert load_recipe("demo", ["model.fp8=true"]).digest[:8] != "16078ba1"


def test_overrides_take_their_settings_type():
    overrides = "data.path=2024", "data.flip=true", "optimizer.learning_rate=3e-4", "optimizer.clip_norm=null"
    recipe = load_recipe("mnist-mlp", [*overrides, "model.hidden_sizes=[3,4]", "model.image_size=[5,6]"])
    assert (recipe.data.path, recipe.data.flip) == ("2024", True)
    assert (recipe.optimizer.learning_rate, recipe.optimizer.clip_norm) == (3e-4, None)
    assert recipe.model_config(2).widths == (30, 3, 4, 2)


def test_a_path_may_begin_with_a_bracket_and_yes_is_no_number(tmp_path):
    assert load_recipe("demo", ["data.path=[2024] notes.txt"]).data.path == "[2024] notes.txt"
    (tmp_path / "a.yaml").write_text((RECIPES / "demo.yaml").read_text().replace("steps: 1600", "steps: yes"))
    with pytest.raises(ValueError, match=r"train\.steps reads as True"):
        load_recipe(str(tmp_path / "a.yaml"))


@pytest.mark.parametrize(
    ("name", "momentum", "decay"), [("sgd", None, None), ("adamw", None, 0.05), ("muon", 0.9, None)]
)
def test_switching_the_optimizer_keeps_only_the_options_that_it_has(name, momentum, decay):
    optimizer = load_recipe("mnist-vit", [f"optimizer.name={name}"]).optimizer
    assert (optimizer.momentum, optimizer.weight_decay) == (momentum, decay)


@pytest.mark.parametrize("path", ["2024", "2024-05-01", "1.10", "007"])
def test_a_file_means_what_the_same_overrides_mean(tmp_path, path):
    text = f"model: {{kind: mlp, image_size: [010, 8]}}\ndata: {{path: {path}}}\ntrain: {{seed: 010, steps: 1_000}}"
    (tmp_path / "a.yaml").write_text(text)
    recipe = load_recipe(str(tmp_path / "a.yaml"))
    assert (recipe.data.path, recipe.train.seed, recipe.train.steps) == (path, 10, 1000)
    assert recipe.model_config().image_size == (10, 8)


def test_a_file_saved_on_windows(tmp_path):
    text = "model: {kind: mlp, image_size: 4}\r\n\r\ndata:\r\noptimizer:\r\n  learning_rate: 3e-4\r\n"
    (tmp_path / "A.YML").write_bytes(text.encode("utf-8-sig"))
    assert load_recipe(str(tmp_path / "A.YML")).optimizer.learning_rate == 3e-4


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stpes=3", "There is no setting train.stpes. Did you mean train.steps?"),
        ("model.patch_size=3", "There is no setting model.patch_size."),
        ("optimiser.name=adam", "Did you mean optimizer?"),
        ("steps=3", "Write section.key=value"),
        ("train.steps=many", "train.steps is 'many'. Input should be a valid integer"),
        ("train.steps=0", "In train: steps is 0"),
        ("model.kind=bert", "model.kind is 'bert'. Choose one of 'gpt', 'vit', 'mlp'"),
        ("model.num_heads=5", "d_model 64 does not split into num_heads 5"),
        ("model.norm=group", "model.norm is 'group'. Input should be 'layer', 'rms' or 'batch'"),
        ("optimizer.name=moun", "There is no optimizer 'moun'"),
        ("optimizer.learning_rate=nan", "should be a finite number"),
        ("optimizer.beta=0.5", "has no option 'beta'"),
        ("data.validation_fraction=1", "must be above 0 and below 1"),
    ],
)
def test_a_wrong_override_is_explained(override, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        load_recipe("demo", [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: {kind: mlp}", "model.image_size is missing"),
        ("model: {kind: mlp, image_sise: 3}", "Did you mean model.image_size?"),
        ("train:\n  steps: 1\n  steps: 2", "line 3: 'steps' is given twice"),
        ("train:\n\tsteps: 1", "not valid YAML at line 2"),
        ("steps: 1", "must have the sections"),
    ],
)
def test_a_wrong_file_is_explained(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(ValueError, match=re.escape(message)):
        load_recipe(str(tmp_path / "a.yaml"))
