"""Other people's files: pickles that are read without running them, and pretrained weights."""
