"""What programs cost when compiled for H100s. Nothing runs, so nothing here is a time."""
