"""How an episode calls the user's code: on which thread, with which random draws, and whose fault an error is."""
