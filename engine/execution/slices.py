"""One job of many rows, run in slices by one or more threads.

A slice's tensors stay in the cache from layer to layer, and on one core.
"""

import itertools
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from engine.analysis.rows import OutputAxes
from engine.execution.collation import create_index
from engine.execution.run_context import Result, RunContext
from engine.interrupts import is_from_signal_handler
from engine.tensors.spec import copy_value


class SlicedJob:
    def __init__(
        self,
        feed: dict[str, Any],
        input_axes: Mapping[str, int | None],
        output_axes: OutputAxes,
        row_count: int,
        slice_count: int,
    ) -> None:
        self._feed = feed
        self._input_axes = input_axes
        self._output_axes = output_axes
        self._row_count = row_count
        offsets = (row_count * index // slice_count for index in range(slice_count + 1))
        self._spans = deque(itertools.pairwise(offsets))
        self.outputs: Result = {}
        self.has_failed = False

    def run_slices(self, context: RunContext) -> None:
        """Run slices until none is left. Each is copied out while it is in the cache."""
        while not self.has_failed:
            try:
                start, stop = self._spans.popleft()
            except IndexError:
                return
            try:
                values = context.run_feed(self.create_feed(start, stop))
                for name, value in zip(context.names, values, strict=True):
                    self._store_output(name, value, start, stop)
            except BaseException as error:
                self.has_failed = True
                if not isinstance(error, Exception) or is_from_signal_handler(error):
                    raise

    def create_feed(self, start: int, stop: int) -> dict[str, Any]:
        feed = dict(self._feed)
        for name, axis in self._input_axes.items():
            if axis is not None:
                feed[name] = np.ascontiguousarray(feed[name][create_index(axis, start, stop)])
        return feed

    def _store_output(self, name: str, value: Any, start: int, stop: int) -> None:
        if (axis := self._output_axes[name]) is None:
            self.outputs[name] = copy_value(value)
            return
        is_list = isinstance(value, list)
        length_per_row = (len(value) if is_list else value.shape[axis]) // (stop - start)
        if (output := self.outputs.get(name)) is None:
            length = length_per_row * self._row_count
            if is_list:
                output = [None] * length
            else:
                shape = *value.shape[:axis], length, *value.shape[axis + 1 :]
                output = np.empty(shape, value.dtype)
            output = self.outputs.setdefault(name, output)
        start, stop = length_per_row * start, length_per_row * stop
        if is_list:
            output[start:stop] = copy_value(value)
        else:
            np.copyto(output[create_index(axis, start, stop)], value)
