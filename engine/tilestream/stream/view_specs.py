from .views import View as View  # noqa  # TEMPORARY
from .views import moco_views as moco_views  # TEMPORARY
from .views import multi_crop_views as multi_crop_views  # TEMPORARY
