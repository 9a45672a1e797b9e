"""Labelling a scan from a few painted patches, called dabs. docs/complete.md explains the method."""
