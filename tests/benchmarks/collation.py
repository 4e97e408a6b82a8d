"""The collation and splitting of one-row jobs that the user of a batching library implements."""

from dataclasses import dataclass, field

import numpy as np

Feed = dict[str, np.ndarray]


def get_sequence_length(feed: Feed) -> int:
    """Return the size of axis 1 of a job's first input."""
    return next(iter(feed.values())).shape[1]


@dataclass(frozen=True)
class Collator:
    """A model's batch axes: 0 by default. An input whose axis is None is shared by all jobs."""

    input_batch_axes: dict[str, int | None] = field(default_factory=dict)
    output_batch_axes: dict[int, int] = field(default_factory=dict)
    pads: bool = False  # Pad axis 1 of the inputs with zeros, and trim axis 1 of the outputs.

    def collate_feeds(self, feeds: list[Feed]) -> Feed:
        if len(feeds) == 1:
            return feeds[0]
        return {
            name: self._concatenate_arrays(name, [feed[name] for feed in feeds])
            for name in feeds[0]
        }

    def split_outputs(self, outputs: list, feeds: list[Feed]) -> list:
        if len(feeds) == 1:
            return [outputs]
        columns = [
            self._split_rows(output_index, output, feeds)
            for output_index, output in enumerate(outputs)
        ]
        return list(zip(*columns, strict=True))

    def _concatenate_arrays(self, name: str, arrays: list[np.ndarray]) -> np.ndarray:
        if self.pads:
            padded = np.zeros((len(arrays), max(a.shape[1] for a in arrays)), arrays[0].dtype)
            for row, array in zip(padded, arrays, strict=True):
                row[: array.shape[1]] = array[0]
            return padded
        axis = self.input_batch_axes.get(name, 0)
        return arrays[0] if axis is None else np.concatenate(arrays, axis)

    def _split_rows(self, output_index: int, output: np.ndarray | list, feeds: list[Feed]) -> list:
        if isinstance(output, list):
            return [[row] for row in output]
        if self.pads:
            return [
                row[None, : get_sequence_length(feed)]
                for row, feed in zip(output, feeds, strict=True)
            ]
        axis = self.output_batch_axes.get(output_index, 0)
        return list(np.expand_dims(np.moveaxis(output, axis, 0), axis + 1))
