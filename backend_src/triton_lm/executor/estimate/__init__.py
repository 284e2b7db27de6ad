"""What a load would take, from a checkpoint's config alone."""
