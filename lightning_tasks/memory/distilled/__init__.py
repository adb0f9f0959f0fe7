"""A memory that reads each token, is fitted to the language model's own labels, and is then tuned by CMA-ES."""
