"""Query strategies: short compositions of votes, a score and a selector."""
