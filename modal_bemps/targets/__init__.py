"""The kinds of label. Each is one class that checks, encodes, decodes and scores its labels."""
