"""The JSON format of saved networks, problems and results."""
