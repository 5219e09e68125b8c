"""Trainable and packed modules, and the plan that gives each module its scheme."""
