"""Learning a surrogate from observations alone."""
