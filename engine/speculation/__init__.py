"""Where draft tokens come from. The scheduler checks them, so nothing here can change a reply."""
