"""The manual, and the docstrings from which the API reference is generated."""

import dataclasses
import inspect
import re
from typing import Unpack, get_args, get_origin

import pytest
from numpydoc.docscrape import NumpyDocString

import rankfill
from docs.generate_tables import PAGE_PATH, TABLE_SPECS, replace_tables
from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
PUBLIC_OBJECTS = {name: getattr(rankfill, name) for name in rankfill._PUBLIC_MODULES}
PUBLIC_CLASSES = [value for value in PUBLIC_OBJECTS.values() if inspect.isclass(value)]
FUNCTION_NAMES = [name for name, value in PUBLIC_OBJECTS.items() if not inspect.isclass(value)]


def get_attribute_names(public_class):
    """Return the public attributes of `public_class`, including those that only instances have."""
    names = set(dir(public_class)) | set(inspect.get_annotations(public_class))
    names.update(getattr(public_class, "__static_attributes__", ()))
    if dataclasses.is_dataclass(public_class):
        names.update(field.name for field in dataclasses.fields(public_class))
    return {name for name in names if not name.startswith("_")}


def get_parameter_names(value):
    """Return the parameters of a callable, including the keys of ``**options: Unpack[...]``."""
    try:
        parameters = inspect.signature(value).parameters
    except TypeError, ValueError:  # Properties and some built-in classes have no signature.
        return set()
    names = set(parameters)
    for parameter in parameters.values():
        if get_origin(parameter.annotation) is Unpack:
            (options_class,) = get_args(parameter.annotation)
            names.update(inspect.get_annotations(options_class))
    return names


def find_backticked_names(docstring):
    """Return the dotted names in single backticks, excluding literals and roles such as ``:math:``."""
    text = re.sub(r"``.+?``|:\w+:`.+?`", "", docstring, flags=re.DOTALL)
    return [span for span in re.findall(r"`([^`]+)`", text) if re.fullmatch(r"[\w.]+", span)]


def list_documented_objects(value):
    """Return `value` and, for a class, the public methods and properties that it defines."""
    if not inspect.isclass(value):
        return [value]
    members = [getattr(value, name) for name in vars(value) if not name.startswith("_")]
    return [value, *(member for member in members if inspect.isroutine(member) or type(member) is property)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page):
    for example in re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
        exec(example, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text(encoding="utf-8")):
        assert (page.parent / link).exists(), link


def test_readme_has_exactly_one_python_block():
    assert (ROOT / "README.md").read_text(encoding="utf-8").count("```python") == 1


def test_benchmark_tables_are_up_to_date():
    text = PAGE_PATH.read_text(encoding="utf-8")
    assert sorted(re.findall(r"<!-- table: (\w+) -->", text)) == sorted(TABLE_SPECS)
    assert text == replace_tables(text), "run: python docs/generate_tables.py"


@pytest.mark.parametrize("name", FUNCTION_NAMES)
def test_docstring_parameters_match_signature(name):
    function = PUBLIC_OBJECTS[name]
    documented_names = [
        parameter_name.strip(" *\\")
        for parameter in NumpyDocString(inspect.getdoc(function))["Parameters"]
        for parameter_name in parameter.name.split(",")
    ]
    assert documented_names == list(inspect.signature(function).parameters)


@pytest.mark.parametrize("name", FUNCTION_NAMES)
def test_docstring_has_returns_and_examples(name):
    function = PUBLIC_OBJECTS[name]
    sections = NumpyDocString(inspect.getdoc(function))
    assert sections["Examples"]
    if inspect.signature(function).return_annotation is not None:
        assert sections["Returns"]


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_docstring_refers_only_to_public_names(name):
    """A name in single backticks is a parameter, an attribute of a public class, or a public name."""
    value = PUBLIC_OBJECTS[name]
    known_names = {"rankfill", *PUBLIC_OBJECTS, *get_parameter_names(value)}
    for public_class in PUBLIC_CLASSES:
        known_names |= get_attribute_names(public_class)
    unknown_names = set()
    for documented in list_documented_objects(value):
        for reference in find_backticked_names(inspect.getdoc(documented) or ""):
            unknown_names |= set(reference.split(".")) - known_names - get_parameter_names(documented)
    assert not unknown_names
