"""Surrogates of four partial differential equations, beside a Fourier neural operator and a U-Net."""
