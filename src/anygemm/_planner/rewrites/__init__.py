"""What the planner does for an engine that cannot take a problem as it is: one rewrite to a file."""
