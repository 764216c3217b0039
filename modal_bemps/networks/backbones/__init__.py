"""How each kind of row becomes the members' input."""
