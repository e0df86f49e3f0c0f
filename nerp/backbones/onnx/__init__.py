"""Convert image towers to ONNX, and run them in ONNX Runtime."""
