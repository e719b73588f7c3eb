"""WebDataset tar files and Parquet files, read a block at a time."""
