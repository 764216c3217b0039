"""Estimators that vote, and the rows that each member learns from."""

# Here, so that the command line can list them without importing torch.
VALIDATIONS = ("dynamic", "constant", "none", "fixed")
