from .columns import Condition as Condition  # noqa  # TEMPORARY
