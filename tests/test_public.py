"""The public names: their docstrings, their examples, and the types of their options."""

import doctest
import inspect
import re
import sys
from collections import defaultdict
from functools import cached_property
from typing import get_args

import dask.base
import pytest

import nearkin
import nearkin.dask
import nearkin.report
from nearkin.inspection.explanation import Explanation
from nearkin.metrics import scorers
from nearkin.neighbors.weights import WEIGHTINGS, WeightingName
from nearkin.preprocessing.encoder import METRIC_POWERS, MetricName
from nearkin.preprocessing.scaling import SCALES, ScaleName

PUBLIC_OBJECTS = {
    f"{package.__name__}.{name}": getattr(package, name)
    for package in (nearkin, nearkin.dask, nearkin.report)
    for name in package.__all__
} | {"Explanation": Explanation}


def iter_public_members(cls):
    """Yield the public methods and properties of `cls`, except those that scikit-learn defines."""
    for name, member in inspect.getmembers_static(cls):
        function = member.fget if isinstance(member, property) else member
        function = member.func if isinstance(member, cached_property) else function
        if not name.startswith("_") and inspect.isfunction(function) and function.__module__.startswith("nearkin"):
            yield name, function


def parse_parameters(documented):
    """Map each name under Parameters in the numpydoc docstring of `documented` to its type and description."""
    section = re.search(r"^Parameters\n-+\n(.*?)(?:\n\n|\Z)", inspect.cleandoc(documented.__doc__), re.M | re.S)
    entries = re.findall(r"^\**(\w+)(?: : (.*))?((?:\n +.*)+)", section[1] if section else "", re.M)
    return {name: (type_text, " ".join(text.split())) for name, type_text, text in entries}


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_every_parameter_and_return_value_is_documented(name):
    public_object = PUBLIC_OBJECTS[name]
    for member_name, documented in [
        (name, public_object),
        *(iter_public_members(public_object) if inspect.isclass(public_object) else ()),
    ]:
        assert documented.__doc__, member_name
        if documented is Explanation:  # Users never construct one.
            continue
        signature = inspect.signature(documented)
        assert parse_parameters(documented).keys() == signature.parameters.keys() - {"self"}, member_name
        if inspect.isfunction(documented) and parse_parameters(documented) and signature.return_annotation is not None:
            assert "Returns\n-------" in inspect.cleandoc(documented.__doc__), member_name
        for argument, (type_text, _) in parse_parameters(documented).items():
            if default_match := re.search(r"default=(\S+)$", type_text):
                assert default_match[1].replace('"', "'") == repr(signature.parameters[argument].default), (
                    member_name,
                    argument,
                )


@pytest.mark.parametrize(
    "name",
    [
        name
        for name, public_object in PUBLIC_OBJECTS.items()
        if inspect.isclass(public_object) or ">>>" in public_object.__doc__
    ],
)
def test_docstring_examples_pass(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    public_object = PUBLIC_OBJECTS[name]
    namespace = {} if inspect.isclass(public_object) else dict(vars(sys.modules[public_object.__module__]))
    result = doctest.DocTestRunner().run(
        doctest.DocTestParser().get_doctest(public_object.__doc__, namespace, name, None, 0)
    )
    assert result.attempted
    assert not result.failed


@pytest.mark.parametrize("task", ["Classifier", "Regressor"])
def test_dask_parameter_docs_match_local_estimator(task):
    local, distributed = (parse_parameters(getattr(package, f"AutoKNN{task}")) for package in (nearkin, nearkin.dask))
    assert {name for name in distributed if distributed[name] != local.get(name)} == {"sample_rows", "n_jobs"}


def test_drop_in_estimators_document_shared_parameters_identically():
    descriptions = defaultdict(set)
    for name, public_object in PUBLIC_OBJECTS.items():
        if inspect.isclass(public_object) and "Neighbors" in name and "Auto" not in name:
            for argument, entry in parse_parameters(public_object).items():
                descriptions[argument].add(entry)
    assert {argument for argument in descriptions if len(descriptions[argument]) > 1} == {"ties", "n_neighbors"}


SCORE_NAMES = [scorer.name for scorer in (*scorers.CLASSIFICATION_SCORERS, *scorers.REGRESSION_SCORERS)]


@pytest.mark.parametrize(
    ("argument", "literal", "accepted"),
    [
        ("weights", WeightingName, WEIGHTINGS),
        ("scale", ScaleName, SCALES),
        ("metric", MetricName, METRIC_POWERS),
        ("scoring", scorers.ScoreName, [*SCORE_NAMES, *scorers._SKLEARN_ALIASES, "f1_macro"]),
    ],
)
def test_literal_types_match_accepted_and_documented_options(argument, literal, accepted):
    """The other options are checked against their `Literal` itself."""
    text = str(
        [
            parse_parameters(estimator_class)[argument]
            for estimator_class in (nearkin.AutoKNNClassifier, nearkin.AutoKNNRegressor)
        ]
    )
    assert set(get_args(literal)) == set(accepted) == set(re.findall(r'"(.*?)"', text))


def test_importing_unknown_name_raises_import_error():
    with pytest.raises(ImportError):
        from nearkin import Nonsense  # noqa: F401


def test_dask_tokenize_distinguishes_fits_with_equal_parameters():
    first, second = (nearkin.KNeighborsRegressor(1).fit([[0]], [target]) for target in (1, 2))
    assert dask.base.tokenize(first) != dask.base.tokenize(second)
    assert dask.compute(first, dask.delayed(0))[0].predict([[0]]) == 1
