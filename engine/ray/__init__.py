"""The same program on a Ray cluster: :class:`ClusterSession`. Needs the ``ray`` extra.

The client is an ordinary session with a remote backend. It validates, orders, limits and settles
jobs; its workers send them to replicas, where another session batches and runs them.
"""

import importlib.util
import logging
import sys

# A plain directory named "ray", as Ray leaves in the temporary directory, has no spec origin.
if getattr(importlib.util.find_spec("ray"), "origin", None) is None:
    raise ImportError(
        "engine.ray needs Ray: install onnx-engine with its 'ray' extra, "
        "as in pip install '.[ray]', or run pip install ray"
    )

_excepthook, _record_factory = sys.excepthook, logging.getLogRecordFactory()
try:
    from engine.ray.session import ClusterSession, ReplicaStats
finally:  # the first import of Ray replaces both
    sys.excepthook = _excepthook
    logging.setLogRecordFactory(_record_factory)

__all__ = ["ClusterSession", "ReplicaStats"]
