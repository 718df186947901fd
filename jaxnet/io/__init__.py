"""File input and output: readers for problems and solutions, the saved-file format, and atomic writes."""
