"""`spectre control`, from the HTTP route to each scheduler."""
