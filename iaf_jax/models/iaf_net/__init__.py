"""IAF-Net (Xu et al., AAAI 2021). docs/iaf-net.md lists where it departs from the paper."""
