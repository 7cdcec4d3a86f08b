"""How each family of models writes tool calls: one file for each, with how to read them and their grammar."""
