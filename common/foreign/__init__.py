"""Other people's files: pickles that are read without running them, tables, weights."""
