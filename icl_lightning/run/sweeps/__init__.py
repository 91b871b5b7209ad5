"""Many runs: sweeps, report cards and `reproduce`."""
