"""Pure arithmetic: carbon, quality, green metrics, forecasts."""
