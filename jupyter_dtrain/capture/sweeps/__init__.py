"""Works out how a sweep's values reach the program, and refuses a sweep whose trials would be the same."""
