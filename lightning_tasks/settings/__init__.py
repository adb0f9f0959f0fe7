"""From config files and flags to objects."""
