"""The loop: its cells, its schedules in training, its halting rules, and the state that it carries."""
