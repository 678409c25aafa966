"""Many runs: sweeps, and comparing them."""
