"""The last complete contents of `checkpoint_dir()`: sealed on the nodes, and put together by the follower."""
