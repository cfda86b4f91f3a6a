"""What joins a target and a drafter: messages, sockets, addresses and keys."""
