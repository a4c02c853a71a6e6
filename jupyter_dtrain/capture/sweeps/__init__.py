"""Works out how a sweep's values reach the program, and refuses a sweep that would not vary it."""
