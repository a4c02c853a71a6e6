"""Where a node's ranks are: a witness in each says so, and the agent asks them all and words the answers."""
