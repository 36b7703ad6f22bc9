"""Random problems in bulk, each checked element by element. Run `make stress`."""
