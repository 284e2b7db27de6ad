"""Each operation in plain torch: its definition, and what runs where no kernel does."""
