"""The only importer of onnxruntime: devices, the thread budget, building and running."""
