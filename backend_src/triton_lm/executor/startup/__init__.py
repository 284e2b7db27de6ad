"""What runs once at load, to choose an executor's parts and size them."""
