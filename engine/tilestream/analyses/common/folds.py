from .cohort import splits_of as splits_of  # noqa  # TEMPORARY
from .cohort import pretraining_note as pretraining_note  # noqa  # TEMPORARY
from .cohort import pretrained_on as pretrained_on  # noqa  # TEMPORARY
