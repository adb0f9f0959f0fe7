"""Data assimilation in plain torch: 4D-Var, and ensemble Kalman filters whose members are (..., members, sites)."""
