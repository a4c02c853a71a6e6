"""Takes the ranks' stacks. A thread in each rank serves them, and the agent collects and formats them."""
