"""Derives each blocking call ``x`` from its ``x_async``."""

import functools
from collections.abc import Callable

from engine.scheduling.job import Job
from engine.scheduling.workers import wait_for_own_job


def make_blocking[**P, T](submit: Callable[P, Job[T]]) -> Callable[P, T]:
    @functools.wraps(submit)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return wait_for_own_job(submit(*args, **kwargs))

    call.__name__ = submit.__name__.removesuffix("_async")
    call.__qualname__ = submit.__qualname__.removesuffix("_async")
    call.__doc__ = f"Block until :meth:`{submit.__name__}` is done, and return its result."
    return call
