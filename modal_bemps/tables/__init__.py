"""Users' tables: reading them, always in parts, and writing them."""
