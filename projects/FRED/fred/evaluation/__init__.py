"""Scoring by DOTA's protocol, threshold tuning, error analysis and equivariance checks."""
