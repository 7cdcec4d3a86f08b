"""One decoder, a short description for each family, and checkpoint loading."""
