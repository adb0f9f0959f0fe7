"""An eviction policy that scores each token, is fitted to the language model's own labels, and is tuned by CMA-ES."""
