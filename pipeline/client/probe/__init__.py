"""Find out whether a server is fit for the job, which model it serves, and what must change if it is not fit."""
