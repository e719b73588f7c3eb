"""Models of which each rank of a group holds a slice. FSDP2 shards them; we fix the sums."""
