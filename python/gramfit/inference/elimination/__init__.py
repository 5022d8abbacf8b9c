"""Inference for a solution whose dummies were eliminated, in time linear in the levels."""
