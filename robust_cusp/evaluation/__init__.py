"""Running a sweep, storing it, and deciding what it shows. Only `engine` and `preparation` import torch."""
