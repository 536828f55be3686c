"""Preprocessing, augmentation and perturbation of tiles."""
