"""IAF-Net (Xu et al., AAAI 2021). docs/models.md lists where it departs from the paper."""
