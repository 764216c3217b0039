"""Checks on what users hand us: arguments, rows and labels."""
