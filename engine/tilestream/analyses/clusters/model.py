from ..common.clustering.model import ClusterModel as ClusterModel  # noqa  # TEMPORARY
from ..common.clustering.model import fit_cluster_model as fit_cluster_model  # TEMPORARY
