"""Runs that take a moment, with their inputs. The check of a GPU and the tests both use them."""
