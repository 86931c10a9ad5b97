"""Events, rules, verdicts and plans: pure data in and out."""
