"""Parts of a procedure that several recipes hold."""
