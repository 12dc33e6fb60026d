from ..common.clustering.model import ClusterAssignment as ClusterAssignment  # noqa  # TEMPORARY
from ..common.clustering.model import assign as assign  # TEMPORARY
