from .urls import HeaderFile as HeaderFile  # noqa  # TEMPORARY
