"""Proofs for ReLU networks and linear models, by bound propagation. Start with prover.py."""
