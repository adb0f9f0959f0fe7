"""An eviction policy that reads only attention weights, and whose parameters CMA-ES evolves."""
