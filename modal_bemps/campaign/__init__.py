"""Labelling a real file, a batch at a time, with nothing lost."""
