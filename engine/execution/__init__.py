"""Running planned steps on a device."""
