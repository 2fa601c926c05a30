"""ONNX operators in torch. Each takes its inputs by position, and its attributes by their ONNX names, in snake case.

None takes an attribute that it does not implement. A keyword `context` receives what else is known of the node.
"""
