"""Real servers of the paper's sizes on one card, with random weights and recorded acceptance."""
