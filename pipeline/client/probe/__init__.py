"""Is this server fit for the job, which model does it serve, and what must change if it is not fit."""
