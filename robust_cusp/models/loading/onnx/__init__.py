"""ONNX files. onnxruntime judges them as they are, and a copy of the graph in torch gives the gradients."""
