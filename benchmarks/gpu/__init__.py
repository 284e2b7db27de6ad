"""What `make gpu-check` runs. `main.py` has its parts in their order."""
