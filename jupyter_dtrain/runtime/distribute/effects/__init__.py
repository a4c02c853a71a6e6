"""Makes the effects of a distributed job happen once, although every rank runs every line."""
