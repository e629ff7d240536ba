"""Running stages on the stock runtime."""
