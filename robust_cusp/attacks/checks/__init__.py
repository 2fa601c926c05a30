"""The self-checks, which ask whether an attack could work."""
