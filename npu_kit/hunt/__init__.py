"""Audits and sweeps, which pick the cases themselves."""
