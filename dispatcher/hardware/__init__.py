"""The vendors' facts, as data: architectures, lane layouts and occupancy."""
