from .urls import HeaderFile as HeaderFile  # TEMPORARY
