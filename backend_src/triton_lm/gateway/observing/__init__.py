"""What the gateway tells of each request: an id, a log line, metrics and a span."""
