"""The command line. Not copied into stamps."""
