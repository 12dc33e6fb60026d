from ...common.clustering.gaussian_mixture import GaussianMixture as GaussianMixture  # noqa  # TEMPORARY
