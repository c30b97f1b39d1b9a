"""What every part uses: the protocol, dtypes, argument checks and numerics."""
