"""Rows as users hand them over: containers, keys, images and sentences, and sampling a pool."""
