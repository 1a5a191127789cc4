"""How far a job is and what the rest will need, as `status` tells it."""
