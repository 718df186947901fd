"""Networks for tours and assignments that derive their scales from the problem."""
