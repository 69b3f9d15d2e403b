"""`python -m ipycudaguard`: runs a script in a child process, and prints its reports."""
