"""Tells torch.compile which of our functions it may trace, without importing the compiler.

Most of our functions work with addresses and handles, so tracing them would recompile at every
call. The public way to prevent that, `torch.compiler.disable`, takes seconds to import and adds
microseconds to each call. So this module sets the same two marks directly, on the function and on
its code object. If PyTorch stops reading them, results stay correct: the compiler cannot trace into
the extension, so the graph breaks there.
"""

from __future__ import annotations

import functools
import inspect
import sys
from types import CodeType, FunctionType
from typing import Any, Callable, Iterable, Iterator, TypeVar, overload

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])

_frames: Any = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
# Without a declared effect, the compiler may drop, merge or reorder the calls of an operator.
KEEPS_OPERATORS_IN_ORDER = hasattr(getattr(torch.library, "CustomOpDef", None), "register_effect")
_traceable: set[object] = set()

# The compiler recognizes this function, and replaces its result by True while tracing.
is_tracing: Callable[[], bool] = (
    getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", None)
    or getattr(torch._utils, "is_compiling", None)
    or (lambda: False)
)


@overload
def eager(function: _Function) -> _Function: ...
@overload
def eager(*, compiles_callees: bool) -> Callable[[_Function], _Function]: ...
def eager(function: Any = None, *, compiles_callees: bool = False) -> Any:
    """Make a compiled caller break its graph, and run `function` eagerly."""
    if function is None:
        return functools.partial(eager, compiles_callees=compiles_callees)
    function._torchdynamo_disable = True
    _skip(function.__code__, with_callees=not compiles_callees)
    return function


def traceable(function: _Function) -> _Function:
    """Let `function` become part of a graph, if this PyTorch keeps collectives in order there."""
    if KEEPS_OPERATORS_IN_ORDER:
        _traceable.add(function)
    return function


def hide_package(public: Iterable[object]) -> None:
    """Mark the public functions as `eager`, and keep the compiler out of all our other frames."""
    for name, module in list(sys.modules.items()):
        if name.startswith(("horovod.common.", "horovod.torch.")):
            for function in _functions_in(module, name):
                is_eager = hasattr(function, "_torchdynamo_disable")
                for code in _with_nested(function.__code__):
                    if not (is_eager and code is function.__code__):
                        _skip(code, with_callees=False)
    for each in public:
        if isinstance(each, FunctionType) and each not in _traceable:
            eager(each)


def _functions_in(holder: object, module_name: str) -> Iterator[FunctionType]:
    for member in vars(holder).values():
        inner = member.fget if isinstance(member, property) else member
        inner = inner.__func__ if isinstance(inner, (classmethod, staticmethod)) else inner
        inner = inspect.unwrap(inner) if callable(inner) else inner
        if not isinstance(inner, (type, FunctionType)) or inner.__module__ != module_name:
            continue
        if isinstance(inner, FunctionType):
            yield inner
        elif not isinstance(holder, type):
            yield from _functions_in(inner, module_name)


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _skip(code: CodeType, with_callees: bool) -> None:
    if hasattr(_frames, "_FrameExecStrategy"):
        skip, default = _frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT
        strategy = _frames._FrameExecStrategy(skip, skip if with_callees else default)
        _frames.set_code_exec_strategy(code, strategy)
    elif hasattr(_frames, "skip_code"):
        _frames.skip_code(code)
