"""Replaces ``onnxruntime.InferenceSession`` in the modules that refer to it."""

import contextlib
import inspect
import sys
from collections.abc import Iterable

import onnxruntime as ort

_NAME = "InferenceSession"
_EXCLUDED_PREFIXES = "engine.", "onnxruntime.capi."


def replace_session_class(replacement: type) -> contextlib.AbstractContextManager[object]:
    """Takes effect at once. Leaving the returned context restores the previous class."""
    stack, previous = contextlib.ExitStack(), ort.InferenceSession
    if previous is not replacement:
        existing = set(sys.modules.copy())
        rebound = _rebind_class(existing, previous, replacement)
        # A module that is imported under the patch binds the replacement by itself.
        unaffected = existing - rebound
        stack.callback(
            lambda: _rebind_class(sys.modules.copy().keys() - unaffected, replacement, previous)
        )
    return stack


def _rebind_class(module_names: Iterable[str], old: type, new: type) -> set[str]:
    """Return the names of the modules that had imported ``old``."""
    rebound = set()
    for name in module_names:
        module = sys.modules.get(name)
        # A plain getattr would make a lazy module import its content.
        is_bound = inspect.getattr_static(module, _NAME, None) is old
        if is_bound and not f"{name}.".startswith(_EXCLUDED_PREFIXES):
            setattr(module, _NAME, new)
            rebound.add(name)
    return rebound
