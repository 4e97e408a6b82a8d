"""A variable's value in a replica's tensor store. Any thread may use it."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from engine.errors import ExecutionError
from engine.ray.protocol import StoredTensor, intern_dtype
from engine.ray.replica_client import ReplicaClient, ReplicaDiedError
from engine.tensors.spec import Array, TensorHandle


class RemoteTensor(TensorHandle):
    """The replica frees the array when this handle is freed."""

    __slots__ = ("_cached_array", "client", "dtype", "key", "nbytes", "shape", "variable")

    def __init__(self, client: ReplicaClient, variable: str, stored: StoredTensor) -> None:
        self.client = client
        self.variable = variable
        self.key, self.shape, dtype, self.nbytes = stored
        self.dtype = intern_dtype(dtype)
        self._cached_array: Array | None = None
        client.tensor_count += 1

    def __del__(self) -> None:
        self.client.tensor_count -= 1
        self.client.release_key(self.key)

    def copy(self) -> Array:
        return self.copy_all([self])[0]

    @classmethod
    def copy_all(cls, values: Sequence[Any]) -> list[Array]:
        """With one call to each replica."""
        arrays: dict[int, Array] = {}
        for client in {value.client for value in values if value.client.is_up}:
            keys = [value.key for value in values if value.client is client]
            with contextlib.suppress(ReplicaDiedError):
                arrays |= client.call_method("fetch_tensors", keys)
        for value in values:
            if value.key not in arrays:
                raise value.create_loss_error()
        return [np.array(arrays[value.key], value.dtype) for value in values]

    def fetch_cached(self) -> Array:
        """For readers on other replicas: fetched once, and never written to."""
        if self._cached_array is None:
            self._cached_array = self.copy()
        return self._cached_array

    def create_loss_error(self, *, is_on_stream: bool = False) -> ExecutionError:
        owner = "this stream's " if is_on_stream else ""
        return ExecutionError(
            f"{owner}variable {self.variable!r} was lost when replica {self.client.index} died; "
            "restore it from a checkpoint, or set it"
        )
