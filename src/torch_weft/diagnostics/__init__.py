"""What the device notes for its user: counts, events, costs and dumps."""
