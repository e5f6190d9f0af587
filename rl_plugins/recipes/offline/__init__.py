"""Reading, checking and storing a dataset of logged steps, for either host."""
