import pytest

from vlops.core.errors import UsageError
from vlops.core.recipes import read_models, recipe_files, resolve_recipe
from vlops.core.settings import parse_yaml
from vlops.orchestration.params import parse_changes, save_changes


def resolve(project, **settings):
    return resolve_recipe(project, "shop", {"recipe": "albef", **settings})


@pytest.mark.parametrize("size", ["tiny", "small", "base"])
def test_every_recipe_resolves_at_every_size(project, size):
    for name in recipe_files(project):
        assert resolve(project, recipe=name, size=size).finetune[0].steps > 0


def test_text_stays_text_and_numbers_stay_numbers():
    assert parse_yaml("a: no\nb: 2e-05", "") == {"a": "no", "b": 2e-05}
    assert parse_changes(["a.b=1e-4", "a.c=[x, y]"]) == {"a": {"b": 1e-4, "c": ["x", "y"]}}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"finetune": {"lerning_rate": 1}}, "Did you mean 'learning_rate'"),
        ({"vision": {"image_size": -1}}, "vision.image_size"),
        ({"finetune": {"learning_rate": float("nan")}}, "learning_rate"),
        ({"heads": 3}, "multiple of heads"),
        ({"size": "huge"}, "Unknown size 'huge'"),
        ({"recipe": "albf"}, "Did you mean 'albef'"),
    ],
)
def test_a_wrong_setting_is_named(project, settings, message):
    with pytest.raises(UsageError, match=message):
        resolve(project, **settings)


def test_phases_override_their_stage(project):
    stage = {"steps": 7, "phases": [{"data": "web"}, {"data": ["shop"], "steps": 3}]}
    recipe = resolve(project, pretrain=stage, finetune={"phases": []})
    assert [(phase.data, phase.steps) for phase in recipe.pretrain] == [(["web"], 7), (["shop"], 3)]
    assert recipe.finetune == []


def test_a_recipe_extends_another_at_each_size(project):
    (project.root / "models/deep.yaml").write_text("extends: albef\nfusion_layers: 5")
    recipe = resolve(project, recipe="deep", size="tiny")
    assert (recipe.fusion_layers, recipe.text) == (5, resolve(project, size="tiny").text)
    (project.root / "models/deep.yaml").write_text("extends: deep")
    with pytest.raises(UsageError, match="extends itself"):
        resolve(project, recipe="deep")


@pytest.mark.parametrize("changed", ["a", "b", "c"])
def test_a_change_does_not_reach_models_that_share_an_anchor(project, changed):
    text = "models:\n  a: &a {recipe: albef, finetune: {steps: 1}}\n  b: {<<: *a}\n  c: *a\n"
    (project.root / "params.yaml").write_text(text)
    save_changes(project, changed, {"finetune": {"steps": 9}})
    steps = {name: model["finetune"]["steps"] for name, model in read_models(project).items()}
    assert steps == {"a": 1, "b": 1, "c": 1} | {changed: 9}
