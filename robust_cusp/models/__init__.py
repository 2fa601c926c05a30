"""Our networks, users' networks, and the one wrapper through which both are evaluated."""
