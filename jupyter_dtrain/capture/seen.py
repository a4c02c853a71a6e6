"""Defines `Seen`, a set with which a repeated search skips the items that it has already handled."""


class Seen(set[object]):
    def is_new(self, key: object) -> bool:
        """Adds the key, and returns whether it was missing."""
        is_new = key not in self
        self.add(key)
        return is_new
