"""Asking a black box: within a hard limit, with every answer kept, and only while its answers mean something."""
