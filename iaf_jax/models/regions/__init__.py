"""REFL-Net's region-based feature enhancement (Kang et al., 2023), for any network."""
