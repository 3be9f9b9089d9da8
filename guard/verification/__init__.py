"""Proofs and adversarial examples at one eps, with numpy and the model that is served."""
