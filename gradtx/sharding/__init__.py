"""Which axis goes on which devices."""
