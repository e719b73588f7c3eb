"""From files of pictures and labels to a dataset."""
