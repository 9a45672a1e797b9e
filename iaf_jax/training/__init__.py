"""Training: the step, its optimiser, and the loop around them."""
