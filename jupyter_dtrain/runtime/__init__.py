"""What runs on the nodes. Ships in every bundle: standard library only, Python 3.9 and up."""
