"""Keeps a search that runs in rounds from following the same thing twice."""


class Seen(set[object]):
    def is_new(self, key: object) -> bool:
        """Adds the key, and returns whether it was missing."""
        is_new = key not in self
        self.add(key)
        return is_new
