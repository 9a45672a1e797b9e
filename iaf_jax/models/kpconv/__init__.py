"""KPConv (Thomas et al., ICCV 2019), rigid and deformable."""
