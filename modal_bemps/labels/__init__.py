"""The kinds of label. Each is one class that parses, formats, encodes, decodes and scores."""
