"""One decoder, the parts that its layers are made of, and a short description of each family."""
