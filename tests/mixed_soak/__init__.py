"""The soak behind `make soak`: every kind of model, by every kind of route, with faults."""
