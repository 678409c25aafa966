"""Many runs: sweeps, searches and populations, and comparing them."""
