"""What a run may conclude: its self-checks, and the verdicts that rest on them."""
