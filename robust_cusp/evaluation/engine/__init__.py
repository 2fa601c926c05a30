"""Every attack on every model, a chunk of images at a time."""
