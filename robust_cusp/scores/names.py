"""The built-in scores' names, which options and reports need without torch."""

SCORE_METHODS = {
    **dict.fromkeys(["cusp-mse", "cusp-bce", "cusp-cnn"], ("cusp",)),
    "ce-tcp": ("baseline", "cusp"),
    "dirichlet-tcp": ("dirichlet",),
}
"""The scores that only some methods have."""
FEATURE_SCORES = ("geometrical", "distance", "trust", "covariance", "pca", "distillation", "certificates")
SCORES = ("max-softmax", "entropy", "functional", "odin", "random", *SCORE_METHODS, *FEATURE_SCORES)
OWN_SCORES = {"baseline": "max-softmax", "cusp": "cusp-mse", "dirichlet": "dirichlet-tcp"}
"""The one that each method brings."""
