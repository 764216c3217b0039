"""Labelling in the browser: a thin layer over a campaign."""
