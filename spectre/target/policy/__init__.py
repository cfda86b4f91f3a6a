"""What each round does: `paper` or `auto` decides it, from estimates that are learned online."""
