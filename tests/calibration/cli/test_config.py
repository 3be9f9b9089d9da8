"""One declaration gives a setting its flag, its keyword, its range and its help."""

import inspect
import pydoc

import click
import numpy as np
import pytest

import calibration
from calibration import config
from calibration.cli.options import setting_options
from calibration.margins.attacks.efforts import EFFORTS
from calibration.margins.threats.norms import NORMS
from guard import GuardError
from guard.cli import guard

FUNCTIONS = ("calibrate", "compare", "robust_accuracy", "verify")


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_flag_is_a_keyword_that_help_shows(name):
    function = getattr(calibration, name)
    flags = {each.name for each in guard.commands[name.replace("_", "-")].params}
    flags = {flag for flag in flags if not flag.endswith(("_ratio", "_rate", "_increase", "_drop"))}
    flags -= {"as_json", "save_examples", "min_tau", "min_robust_accuracy", "max_segment_gap"}
    assert flags == inspect.signature(function).parameters.keys() - {"gates", "progress"}
    assert "limit: Use only the first N rows." in pydoc.render_doc(function)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_unknown_keyword_is_a_type_error(name):
    arguments = ["a", "b", "c"][: 3 if name == "compare" else 2]
    with pytest.raises(TypeError, match="unexpected keyword argument 'epsilon'"):
        getattr(calibration, name)(*arguments, epsilon=None)


def test_a_command_receives_only_the_flags_that_were_typed():
    command = click.command()(setting_options(config.CalibrateSettings)(lambda **typed: typed))
    flags = "--eps 1/4 --bounds none --no-clever --drop-output a,b --drop-output c --top-k 2"
    assert command.main(flags.split(), standalone_mode=False) == {
        "eps": 0.25,
        "bounds": None,
        "clever": False,
        "drop_output": ["a", "b", "c"],
        "top_k": 2,
    }


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"eps": None}, "--eps is missing; give"),
        ({"eps": np.inf}, "--eps is inf; give a positive distance"),
        ({"recall": "most"}, "--recall is 'most'; give a share between 0 and 1"),
        ({"top_k": 0}, "--top-k is 0; give a whole number, 1 or more"),
        ({"top_k": 2.5}, "--top-k is 2.5; give a whole number"),
        ({"min_confidence": 1}, "--min-confidence is 1; give a probability between 0 and 1"),
        ({"score_type": "odds"}, "--score-type is 'odds'; give one of 'logit', 'probability'"),
        ({"flag_share": 0.1}, "cannot go with --eps"),
    ],
)
def test_a_bad_value_names_its_flag_and_the_remedy(keywords, message):
    with pytest.raises(GuardError, match=message):
        config.CalibrateSettings.of({"eps": 0.1} | keywords)


def test_numpys_numbers_become_pythons():
    settings = config.CalibrateSettings(np.float32(0.5), seed=np.int64(3), only_eps=np.True_)
    kinds = [type(each) for each in (settings.eps, settings.seed, settings.only_eps)]
    assert kinds == [float, int, bool]


def test_the_choices_are_those_that_the_attack_has():
    assert {name: norm.order for name, norm in NORMS.items()} == config.NORM_ORDERS
    assert tuple(EFFORTS) == config.EFFORTS
