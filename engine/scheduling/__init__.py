"""Every state transition of a job. Nothing here knows ONNX.

The scheduler's lock and the underscored fields of ``Job`` are private to this package.
"""
