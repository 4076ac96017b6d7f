"""This package holds the functions that a script may call, and the state behind them."""
