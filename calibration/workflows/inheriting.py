"""Giving a workflow the keywords that its caller left out, from an earlier bundle."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from calibration.inputs.precedent import Precedent

_P = ParamSpec("_P")
_T = TypeVar("_T")


def inheriting(
    settings: Callable[[Precedent], dict[str, Any]],
) -> Callable[[Callable[_P, _T]], Callable[_P, _T]]:
    """The bundle is `like`, or else `model`. `load_problem` takes the rest from it."""

    def decorate(workflow: Callable[_P, _T]) -> Callable[_P, _T]:
        known = inspect.signature(workflow).parameters

        @functools.wraps(workflow)
        def run(*arguments: _P.args, **given: _P.kwargs) -> _T:
            keywords: dict[str, Any] = given
            model = arguments[0] if arguments else keywords.get("model")
            precedent = Precedent.find(model, keywords.get("like"))
            for name, value in ({} if precedent is None else settings(precedent)).items():
                is_replaced = name in ("eps", "only_eps") and keywords.get("flag_share") is not None
                if name in known and keywords.get(name) is None and not is_replaced:
                    keywords[name] = value
            return workflow(*arguments, **given)

        return run

    return decorate
