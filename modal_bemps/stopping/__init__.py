"""When more labels stop paying. ``changes`` needs no torch, so a campaign's status can use it."""
