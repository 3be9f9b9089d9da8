"""Proofs for ReLU networks. Start with prover.py."""
