"""Estimators that vote, and the rows that each member learns from."""
