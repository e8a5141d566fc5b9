"""The code that computes the experts' operations, for each kind of device."""
