"""Pickles the kinds of object that plain pickle refuses or gets wrong. `table` picks the reducer."""
