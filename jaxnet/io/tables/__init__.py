"""The reader of delimited tables of cities, distances or edges."""
