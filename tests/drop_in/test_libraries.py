"""Unmodified libraries give the same bits patched, from 32 threads, as unpatched on one."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import engine
from tests.drop_in.comparison import assert_identical, get_graph_stats
from tests.drop_in.libraries import LOADERS

THREAD_COUNT = 32


@pytest.mark.parametrize("name", LOADERS)
def test_patched_library_gives_identical_results(name):
    reference = LOADERS[name](1)
    assert not any(isinstance(model, engine.InferenceSession) for model in reference.sessions)
    expected = list(map(reference.handle_request, range(THREAD_COUNT)))

    with engine.patch_onnxruntime():
        library = LOADERS[name](None)
    with ThreadPoolExecutor(THREAD_COUNT) as executor:
        actual = list(executor.map(library.handle_request, range(THREAD_COUNT)))

    assert_identical(actual, expected)
    for model in library.sessions:
        assert model.fallback_reason is None
        stats = get_graph_stats(model)
        assert stats["succeeded"] >= THREAD_COUNT
        assert stats["failed"] == 0
