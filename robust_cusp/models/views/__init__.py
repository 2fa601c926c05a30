"""The model as an attack sees it: faster, or more differentiable. A view never judges."""
