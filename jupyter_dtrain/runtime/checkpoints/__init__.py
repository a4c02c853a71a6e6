"""The last whole save in `checkpoint_dir()`: committed on the nodes, and put together by the follower."""
