"""The workloads behind `scripts/bench`."""
