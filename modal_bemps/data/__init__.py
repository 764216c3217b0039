"""Reading and writing tables, and the named data sets."""
