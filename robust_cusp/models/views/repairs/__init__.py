"""Differentiable views of models that have lost their gradient. The real model still decides each prediction."""
