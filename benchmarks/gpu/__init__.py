"""What `make gpu-check` runs: the tests on a GPU, then the bare engine beside its peers."""
