"""Loading on demand, the model cache and health, here and on replicas."""

import numpy as np

import engine
from tests.graphs.models import layers
from tests.support import make_reference_runner


def test_lazy_graphs_share_a_budget_and_a_cache(open_session, tmp_path):
    models = {f"g{seed}": layers(128, seed=seed) for seed in range(2)}
    inputs = {"x": np.ones((1, 128), np.float32)}
    with open_session(cache_directory=tmp_path, max_model_bytes=1) as session:
        for name, model in models.items():
            session.add_graph(name, model, lazy=True, idle_timeout=60)
        assert session.list_graphs() == dict.fromkeys(models, engine.GraphStatus("unloaded"))
        assert not list(tmp_path.iterdir())
        for name in [*models] * 2:
            expected = make_reference_runner(models[name])(inputs)
            np.testing.assert_equal(session.run_graph(name, inputs), expected)
        assert session.list_graphs()["g1"].state == "ready"
        session.build_graph("g0")
        assert list(tmp_path.glob("*/weights"))
        assert session.get_health() == engine.Health(live=True, ready=True)
    assert not session.get_health().live
