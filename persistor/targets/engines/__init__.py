"""A file for each way to run a target. `opening` picks one."""
