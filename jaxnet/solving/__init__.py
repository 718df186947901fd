"""`solve`: selecting a network, planning its restarts and reporting the results."""
