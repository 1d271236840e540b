"""The arguments that a method's signature requests."""

from annotationlib import Format
from collections.abc import Callable
from functools import partial
from inspect import Parameter, signature
from typing import Any

type Method = Callable[..., Any]

_RANK_PARAMETER_NAMES = ("rank", "ranks")


def _list_free_parameters(method: Method) -> list[Parameter]:
    """Return the parameters after the data, except those that ``functools.partial`` has bound."""
    try:
        parameters = list(signature(method, annotation_format=Format.STRING).parameters.values())
    except ValueError:  # Some built-in functions have no signature.
        return []
    bound_names = method.keywords if isinstance(method, partial) else {}
    return [parameter for parameter in parameters[1:] if parameter.name not in bound_names]


def find_rank_parameter(method: Method) -> Parameter | None:
    """Return the rank parameter of `method`, unless that has a default other than None."""
    for parameter in _list_free_parameters(method):
        is_unset = parameter.default is Parameter.empty or parameter.default is None
        if parameter.name in _RANK_PARAMETER_NAMES and is_unset:
            return parameter
    return None


def accepts_callback(method: Method) -> bool:
    """Return whether `method` has a free parameter ``callback``, or accepts arbitrary keywords."""
    if isinstance(method, partial) and "callback" in method.keywords:
        return False
    return any(
        parameter.name == "callback" or parameter.kind is Parameter.VAR_KEYWORD
        for parameter in _list_free_parameters(method)
    )


def bind_arguments(method: Method, data: Any, rank: Any) -> Method:
    """Bind `data` to `method`, and also `rank` if it is not None and the signature requests it."""
    parameter = find_rank_parameter(method)
    if parameter is None or rank is None:
        return partial(method, data)
    if parameter.kind is Parameter.POSITIONAL_ONLY:
        return partial(method, data, rank)
    return partial(method, data, **{parameter.name: rank})
