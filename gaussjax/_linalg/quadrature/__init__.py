"""Integrals of the standard normal density over the region lower ≤ A z ≤ upper."""
