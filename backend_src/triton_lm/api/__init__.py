"""The values that every layer shares: requests, outputs, settings and errors. No torch."""
