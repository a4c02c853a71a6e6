"""Works out what a card shows, for both its HTML and its text form."""
