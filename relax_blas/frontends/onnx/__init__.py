"""The ONNX importer. Its entry point is `from_onnx`, in `importer`."""
