"""The figures and targets of hpu_tp's developers. See benchmarks/README.md."""
