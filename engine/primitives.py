"""Threads, locks and waits that work whether or not gevent patches the standard library.

The engine's threads and locks are always the operating system's. Only a wait differs: in a greenlet
it yields to the hub. That is decided at each wait, so patching may come at any time.

The greenlets of one thread share its reentrant locks, so none may wait while it holds one.
"""

import _queue
import _thread
import asyncio
import contextlib
import importlib
import selectors
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Executor
from time import perf_counter
from typing import Any

_JOIN_POLL_SECONDS = 0.001
_KEEPALIVE_POLL_SECONDS = 0.05

_modules = sys.modules


def _get_original(module_name: str, name: str) -> Any:
    if "gevent.monkey" in _modules:
        return _modules["gevent.monkey"].get_original(module_name, name)
    return getattr(importlib.import_module(module_name), name)


RLock = _thread.RLock  # gevent patches these two only under their public names
SimpleQueue = _queue.SimpleQueue
allocate_lock: Callable[[], threading.Lock] = _get_original("_thread", "allocate_lock")
get_ident: Callable[[], int] = _get_original("_thread", "get_ident")
get_main_thread_ident: Callable[[], int] = _get_original("_thread", "_get_main_thread_ident")
sleep_thread: Callable[[float], None] = _get_original("time", "sleep")
ThreadLocal: Any = _get_original("_thread", "_local")
_start_joinable_thread = _get_original("_thread", "start_joinable_thread")

_greenlet_locks: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def get_hub() -> Any:
    """The gevent hub to which the caller must yield when it waits, or ``None``."""
    if "gevent" not in _modules:
        return None
    gevent, monkey = _modules["gevent"], _modules.get("gevent.monkey")
    if not hasattr(gevent, "get_hub"):  # another thread is importing it
        return None
    hub = gevent._hub_local.get_hub_if_exists()  # `get_hub` would give every thread a hub
    if hub is None and getattr(monkey, "saved", None) and get_ident() == get_main_thread_ident():
        hub = gevent.get_hub()
    return None if hub is gevent.getcurrent() else hub  # a signal handler may run in the hub


def sleep(seconds: float) -> None:
    (sleep_thread if get_hub() is None else _modules["gevent"].sleep)(seconds)


def create_wake_lock() -> Any:
    """An acquired lock. Its creator waits in ``acquire(timeout=...)`` for another's ``release``."""
    if "gevent" in _modules and (hub := get_hub()) is not None:
        return _HubWakeLock(hub)
    lock = allocate_lock()
    lock.acquire()
    return lock


def create_event_loop() -> asyncio.AbstractEventLoop:
    """A loop for another thread to run. gevent's selector is bound to its creator's hub."""
    selector_class = _get_original("selectors", "DefaultSelector")
    if selector_class is selectors.DefaultSelector:
        return asyncio.new_event_loop()
    return asyncio.SelectorEventLoop(selector_class())


def get_yielding_lock(lock: threading.RLock) -> contextlib.AbstractContextManager[object]:
    """``lock``, or for a greenlet a counterpart that it may hold while it waits."""
    if get_hub() is None:
        return lock
    counterpart = importlib.import_module("gevent.lock").RLock()
    return _greenlet_locks.setdefault(lock, counterpart)  # type: ignore[no-any-return]


def call_outside_hub[T](function: Callable[..., T], *args: Any) -> T:
    """Call a function that blocks in native code. A greenlet uses its hub's thread pool."""
    if (hub := get_hub()) is None:
        return function(*args)

    def call() -> tuple[Any, Exception | None]:
        try:
            return function(*args), None
        except Exception as error:  # the pool would print it
            return None, error

    result, error = hub.threadpool.apply(call)
    if error is not None:
        raise error
    return result  # type: ignore[no-any-return]


def spawn_task(executor: Executor, task: Callable[[], object]) -> None:
    """Run ``task`` in ``executor``, or in a new greenlet if the caller is one."""
    (executor.submit if get_hub() is None else _modules["gevent"].spawn)(task)


class _HubWakeLock:
    def __init__(self, hub: Any) -> None:
        self._hub = hub
        self._is_released = False
        self._watcher: Any = None
        self._watcher_lock = RLock()  # a closed watcher must not be signalled

    def acquire(self, timeout: float = -1) -> bool:
        event = importlib.import_module("gevent.event").Event()
        with self._hub.loop.async_() as watcher:
            try:
                watcher.start(event.set)
                self._watcher = watcher
                if not self._is_released:
                    event.wait(None if timeout < 0 else timeout)
            finally:
                with self._watcher_lock:
                    self._watcher = None
                watcher.stop()
        return self._is_released

    def release(self) -> None:
        self._is_released = True
        with self._watcher_lock:
            if self._watcher is not None:
                self._watcher.send()


class Condition:
    """``threading.Condition`` on wake locks. Its methods need ``lock``."""

    def __init__(self, lock: Any) -> None:
        self._lock = lock
        self._wake_locks: list[Any] = []

    def wait(self, timeout: float = -1) -> bool:
        self._wake_locks.append(wake_lock := create_wake_lock())
        state = self._lock._release_save()
        try:
            return bool(wake_lock.acquire(timeout=timeout))
        finally:
            self._lock._acquire_restore(state)
            self._wake_locks.remove(wake_lock)

    def notify_all(self) -> None:
        for wake_lock in self._wake_locks:
            with contextlib.suppress(RuntimeError):  # notified, and not yet awake
                wake_lock.release()


class HubKeepalive:
    """Keeps the main hub running while any of ``busy_checks`` is true.

    An idle hub raises ``LoopExit`` in a greenlet that waits for a thread: for an event that a
    callback sets, or for the lock of a logging handler.
    """

    def __init__(self, *busy_checks: Callable[[], object]) -> None:
        self.busy_checks = list(busy_checks)
        self._greenlet: Any = None

    def start(self) -> None:
        if not self._greenlet and get_ident() == get_main_thread_ident() and get_hub() is not None:
            self._greenlet = _modules["gevent"].spawn(self._wait_until_idle)

    def _wait_until_idle(self) -> None:
        sleep(_KEEPALIVE_POLL_SECONDS)
        while any(is_busy() for is_busy in self.busy_checks):
            sleep(_KEEPALIVE_POLL_SECONDS)


class NativeThread(threading.Thread):
    """A daemon thread of the operating system, even where ``Thread`` would start a greenlet."""

    _native_handle: Any = None

    def __init__(self, target: Callable[[], object], name: str) -> None:
        super().__init__(target=target, name=name, daemon=True)

    def start(self) -> None:
        if threading.get_ident is get_ident:
            super().start()
        else:
            self._native_handle = _start_joinable_thread(self._run_with_name, daemon=True)

    def is_alive(self) -> bool:
        handle = self._native_handle
        return super().is_alive() if handle is None else not handle.is_done()

    def wait_for_exit(self, timeout: float | None) -> None:
        """Join, unless the thread never started or is the caller."""
        handle = self._native_handle
        if not self.is_alive() or (handle or self).ident == get_ident():
            return
        if get_hub() is None:
            (handle or self).join(timeout)
            return
        start_time = perf_counter()
        while self.is_alive() and (timeout is None or perf_counter() - start_time < timeout):
            sleep(_JOIN_POLL_SECONDS)

    def _run_with_name(self) -> None:
        threading.current_thread().name = self.name
        self.run()

    def _delete(self) -> None:
        """``Thread`` unregisters by ``get_ident``, which gevent may patch after ``start``."""
        with threading._active_limbo_lock:  # type: ignore[attr-defined]
            threading._active.pop(self.ident, None)  # type: ignore[attr-defined]
