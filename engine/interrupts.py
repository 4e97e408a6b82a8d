"""Recovery from an exception that a signal handler raises inside the engine.

Python runs a handler in the main thread, at any function entry, loop iteration or return from a
native call. Instead of guarding each of those, every public call recovers as the exception leaves:
each scheduler repairs the transition that was cut short, and the locks left held are released.
Python 3.14 can leave one held even in a ``with`` statement. No handler is installed.
"""

import contextlib
import functools
import inspect
import sys
import traceback
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from engine.errors import EngineError
from engine.primitives import RLock, get_ident, get_main_thread_ident

_OWN_PACKAGES = {"engine", "numpy", "onnx", "onnxruntime", *sys.stdlib_module_names}
_USER_CODE_CALLERS = "cli", "delivery.callbacks", "events.registry"
"""These modules call user code or the public API with no lock held, and may catch its errors."""
_TRANSPARENT_MODULES = "api.mapping", "api.scope", "delivery", "interrupts", "threads"
"""Whether a lock is held in these depends on their caller."""


class Recoverable(Protocol):
    def recover(self) -> None:
        """Repair what the calling thread left unfinished. Must be idempotent."""


_locks: weakref.WeakSet[RLock] = weakref.WeakSet()
_recoverables: weakref.WeakSet[Recoverable] = weakref.WeakSet()


def create_lock() -> RLock:
    """A lock that recovery releases. Use it for every lock that a user's thread takes."""
    _locks.add(lock := RLock())
    return lock


def is_lock_owned(lock: Any) -> bool:
    """Whether the calling thread holds ``lock``. ``threading`` has no public equivalent."""
    return lock._is_owned()  # type: ignore[no-any-return]


def bind_is_lock_owned(lock: Any) -> Callable[[], bool]:
    """``is_lock_owned`` for one lock, without the cost of a Python frame."""
    return lock._is_owned  # type: ignore[no-any-return]


def register_recoverable(recoverable: Recoverable) -> None:
    _recoverables.add(recoverable)


def recover_from_exception(error: BaseException) -> None:
    """Call from the frame of a public call, as ``error`` leaves it."""
    # A handler raises an EngineError too, as when its own call to `close` is refused.
    is_interrupt = not isinstance(error, EngineError | GeneratorExit) or is_from_signal_handler(
        error
    )
    if is_interrupt and not _has_outer_engine_frame(sys._getframe(1)):
        recover_engine()


def recover_engine() -> None:
    """Call only where this thread can have no transaction in progress."""
    interrupt = None
    while True:
        try:
            for recoverable in _copy_members(_recoverables):
                recoverable.recover()
            for lock in _copy_members(_locks):
                while is_lock_owned(lock):
                    lock.release()
            break
        except BaseException as error:
            if isinstance(error, Exception) and not is_from_signal_handler(error):
                raise
            interrupt = error  # it restarts the recovery, and is raised afterwards
    if interrupt is not None:
        raise interrupt


def recover_in_public_calls[T](cls: type[T]) -> type[T]:
    """Class decorator: recover in each public method and property that the class defines.

    Methods marked with ``recovers_inline`` are left unwrapped.
    """
    for name, member in list(vars(cls).items()):
        if name.startswith("_") and name not in ("__exit__", "__aexit__"):
            continue
        if isinstance(member, property) and member.fget is not None:
            setattr(cls, name, property(_add_recovery(member.fget), doc=member.__doc__))
        elif inspect.isfunction(member) and not hasattr(member, "recovers_inline"):
            setattr(cls, name, _add_recovery(member))
    return cls


def recovers_inline[F: Callable[..., Any]](method: F) -> F:
    """Mark a method that calls ``recover_from_exception`` itself, to avoid a wrapper's cost."""
    vars(method)["recovers_inline"] = True
    return method


def is_from_signal_handler(error: BaseException) -> bool:
    """Whether ``error``, caught in the engine, came through code that it does not call."""
    return get_ident() == get_main_thread_ident() and any(
        _get_module_name(frame).partition(".")[0] not in _OWN_PACKAGES
        for frame, _ in traceback.walk_tb(error.__traceback__)
    )


def _add_recovery(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except BaseException as error:
            recover_from_exception(error)
            raise
        finally:
            del args  # a job holds its error, whose traceback holds this frame

    @functools.wraps(method)
    async def call_async(*args: Any, **kwargs: Any) -> Any:
        try:
            return await method(*args, **kwargs)
        except BaseException as error:
            recover_from_exception(error)
            raise

    return call_async if inspect.iscoroutinefunction(method) else call


def _copy_members[T](members: weakref.WeakSet[T]) -> list[T]:
    while True:
        with contextlib.suppress(RuntimeError):
            return list(members)


def _get_module_name(frame: Any) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _has_outer_engine_frame(frame: Any) -> bool:
    """Whether an enclosing engine call may rightly hold a lock. It recovers in its own turn."""
    for outer_frame, _ in traceback.walk_stack(frame.f_back) if frame.f_back else ():
        package, _, module = _get_module_name(outer_frame).partition(".")
        if package == "engine":
            if module.startswith(_USER_CODE_CALLERS):
                return False
            if not module.startswith(_TRANSPARENT_MODULES):
                return True
    return False
