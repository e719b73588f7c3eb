"""Where pictures and their labels come from: folders, zips, arrays and label files."""
