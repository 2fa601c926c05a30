"""What an attacker may change. No other code knows a norm by name."""
