"""`kvferry bench`. No imports here: the peers' drivers load this package where only the standard library exists."""
