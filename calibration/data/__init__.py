"""Sample data. This package needs no torch, so `guard score` and `guard predict` use it too."""
