"""Export a fitted model as one ONNX file that runs without nerp."""
