"""The attack that knows about the detector: it looks for images that are wrong and under the alarm threshold."""
