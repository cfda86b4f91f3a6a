"""Both policy cores on a virtual clock."""
