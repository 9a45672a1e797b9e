"""Labelling whole scenes with a trained network."""
