"""Keeps a search that runs in rounds from following the same lead twice."""


class Seen(set[object]):
    def is_new(self, lead: object) -> bool:
        """Adds the lead, and returns whether it was missing."""
        is_new = lead not in self
        self.add(lead)
        return is_new
