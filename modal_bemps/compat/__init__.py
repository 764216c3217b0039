"""Everything that works around modAL: its releases 0.4.1 and 0.4.2.1, and its fits in place."""
