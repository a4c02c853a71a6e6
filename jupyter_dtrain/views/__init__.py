"""The front doors: magics and the command. They parse, call and render."""
